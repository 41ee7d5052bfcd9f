"""What runs inside the processes of a rehearsed command."""
