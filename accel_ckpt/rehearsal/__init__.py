"""`rehearse`: whether the user's own command resumes to the same weights."""
