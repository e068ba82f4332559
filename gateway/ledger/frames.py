"""The journal's bytes. This is a stored format: a change to it needs a new version number.

    segment = "FAREBOXJ" version:u32 frame*
    frame   = marker:4 length:u32 crc32:u32 payload

Integers are little-endian and a payload is one fact in MessagePack. The marker lets a reader find the
next frame after damage. It is not valid UTF-8, so no text inside a fact can pose as a frame.
"""

import struct

FORMAT_VERSION = 1
MAGIC = b"FAREBOXJ"
SEGMENT_HEADER = struct.Struct("<8sI")

MARKER = b"\xc1\xfa\xb0\xff"
FRAME_HEADER = struct.Struct("<4sII")
MAX_PAYLOAD_BYTES = 256 * 1024
