"""Devices, streams, memory, launches and arrays. The names here are those that the layers below use most."""

from gpurt.runtime.arrays import copies, elementwise, importing, views
from gpurt.runtime.arrays.array import Array
from gpurt.runtime.arrays.exporting import host_view
from gpurt.runtime.arrays.views import View
from gpurt.runtime.core.current import StreamLike
from gpurt.runtime.core.devices import Device
from gpurt.runtime.core.queue import Queue
from gpurt.runtime.launch.launching import Tma, launch, resident_blocks
