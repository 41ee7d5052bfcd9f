"""A DCP folder without its metadata: the chunks that its files hold, and new metadata for them."""

import re
from typing import NamedTuple

from accel_ckpt.errors import CheckpointError, escape, unless_damaged
from accel_ckpt.formats.dcp.folder import DcpFolder, Item
from accel_ckpt.formats.torch_archive.salvage import occurrences
from accel_ckpt.formats.torch_archive.write import PickledCall, pickled
from accel_ckpt.formats.torch_archive.zips import END, END_MAGIC, find_ending
from accel_ckpt.location import Location
from accel_ckpt.view import LazyTensor

DATA_FILE = re.compile(r"__(\d{1,6})_(\d{1,6})\.distcp")
_CLASSES = "torch.distributed.checkpoint"


class Found(NamedTuple):
    item: Item
    tensor: LazyTensor | None
    """None for a pickled value, such as a learning rate."""


def scan(folder: Location) -> dict[str, list[Found]]:
    """The chunks in each data file. A file is a series of whole torch archives, which are found by their ends."""
    chunks: dict[str, list[Found]] = {}
    for name in filter(DATA_FILE.fullmatch, folder.names()):
        file, start = folder / name, 0
        chunks[name] = []
        for at, _ in occurrences(file, END_MAGIC):
            length = at + END.size - start
            if start + length <= file.size() and _is_archive(file, start, length):
                item = Item(file, start, length)
                value = item.open().value
                chunks[name].append(Found(item, value if isinstance(value, LazyTensor) else None))
                start += length
        if start != file.size():
            raise CheckpointError(
                f"{escape(file)} is damaged from byte {start:,} on. Chunks have no names, and so can be told apart "
                "only in whole files. Copy it again."
            )
    return chunks


def _is_archive(file: Location, start: int, length: int) -> bool:
    ending = unless_damaged(lambda: find_ending(file, start, length))  # Tensor data may spell the magic number.
    return ending is not None and not ending.shift and not ending.trailing and ending.entries > 0


def metadata_bytes(dcp: DcpFolder) -> bytes:
    """A new .metadata file for the folder. It names torch's own classes, whichever library wrote the chunks."""

    def size(shape: tuple[int, ...]) -> PickledCall:
        return PickledCall("torch.Size", (shape,))

    def made(kind: str, **fields: object) -> PickledCall:
        return PickledCall(f"{_CLASSES}.metadata.{kind}", state=fields)

    def place(item: Item) -> PickledCall:
        fields = {"relative_path": item.file.name, "offset": item.offset, "length": item.length}
        return PickledCall(f"{_CLASSES}.filesystem._StorageInfo", state=fields)

    entries: dict[str, PickledCall] = {key: made("BytesStorageMetadata") for key in dcp.values}
    storage = {made("MetadataIndex", fqn=key, index=None): place(item) for key, item in dcp.values.items()}
    layout = PickledCall("torch.serialization._get_layout", ("torch.strided",))
    memory = PickledCall(f"{_CLASSES}.metadata._MEM_FORMAT_ENCODING", (0,))
    for key, tensor in dcp.tensors.items():
        boxes = []
        for number, chunk in enumerate(tensor.chunks):
            corner = size(chunk.corner)
            boxes.append(made("ChunkStorageMetadata", offsets=corner, sizes=size(chunk.shape)))
            storage[made("MetadataIndex", fqn=key, index=number, offset=corner)] = place(chunk.item)
        properties = PickledCall(
            f"{_CLASSES}.metadata.TensorProperties", state=(tensor.dtype, layout, False, memory, False)
        )
        entries[key] = made("TensorStorageMetadata", properties=properties, size=size(tensor.shape), chunks=boxes)
    return pickled(made("Metadata", state_dict_metadata=entries, planner_data=dcp.nesting, storage_data=storage))
