"""The stream between the kernel and an agent, with both ends in this process."""

import contextlib
import os
import queue
import random
import threading

import pytest

from nbddp._cluster.nodes import frames
from nbddp._cluster.nodes.chunk_cache import ChunkCache, chunks_of
from nbddp._cluster.nodes.spool import Spool
from nbddp._cluster.nodes.stream import Stream
from nbddp._transfer.memory.segment import Segment

MIB = 1 << 20


def segment_of(*buffers):
    segment = Segment()
    for each in buffers:
        segment.write(len(each), [each])
    with segment:
        return Segment(os.dup(segment.fd))


class End:
    def __init__(self, reading, writing, cache):
        self.read_bytes, self.arrived, self.gate = 0, queue.SimpleQueue(), threading.Event()
        self.reader = frames.FrameReader(reading, lambda: not self.stream.has_ended)
        self.stream, read = Stream(self.reader, writing, cache), self.reader.read

        def counting():
            self.gate.wait()
            self.read_bytes += len(content := read())
            return content

        def serve():
            self.arrived.put(self.stream.serve(lambda *each: self.arrived.put(each)))
            os.close(reading)

        self.reader.read = counting
        self.gate.set()
        self.thread = threading.Thread(target=serve, daemon=True)
        self.thread.start()

    def take(self):
        message, segment = self.arrived.get(timeout=30)
        with segment or contextlib.nullcontext():
            return message, segment and bytes(segment.whole())


@pytest.fixture
def ends():
    up, down = os.pipe(), os.pipe()
    both = End(down[0], up[1], None), End(up[0], down[1], ChunkCache())
    yield both
    for each in both:
        each.stream.close()
        each.gate.set()
        each.thread.join(30)
        assert not each.thread.is_alive()


@pytest.mark.parametrize("size", [0, 5, 1 << 18, (1 << 18) + 1, 9 * MIB + 3])
def test_a_segment_arrives_whole_both_ways(ends, size):
    content = random.Random(size).randbytes(size)
    for sender, receiver in (ends, ends[::-1]):
        with Segment() as segment:
            segment.write(0, [content])
            sender.stream.send("with", segment.fd, lane=0)
        sender.stream.send("after", lane=0)
        assert receiver.take() == ("with", content) and receiver.take() == ("after", None)


def test_other_lanes_pass_a_large_segment_and_a_cancelled_one_never_arrives(ends):
    kernel, node = ends
    node.gate.clear()
    with segment_of(random.randbytes(20 * MIB)) as segment:
        kernel.stream.send("large", segment.fd, lane=0)
    kernel.stream.send("behind it", lane=0)
    kernel.stream.send("beside it", lane=1)
    kernel.stream.cancel([0])
    kernel.stream.send("next", lane=0)
    node.gate.set()
    assert [node.take()[0] for _ in range(2)] == ["beside it", "next"] and kernel.stream.progress() is None


def test_only_what_the_node_lacks_is_sent(ends):
    (kernel, node), draw = ends, random.Random(0).randbytes
    first, second = draw(24 * MIB + 100), draw(24 * MIB)

    def cost(*buffers):
        before = node.read_bytes
        with segment_of(*buffers) as segment:
            for rank in range(2):
                kernel.stream.send(rank, segment.fd, lane=rank)
            assert [node.take()[1] for _ in range(2)] == [segment.whole()] * 2
        return (node.read_bytes - before) / MIB

    assert 48 < cost(first, second) < 48.1 and cost(first, second) < 0.1
    assert cost(draw(70_001), second, first) < 6
    assert 0 < cost(first[:MIB] + b"x" + first[MIB + 1 :]) < 6


def test_chunks_cover_any_segment():
    for content in (bytes(9 * MIB), bytes(range(256)) * 9000 + b"end", (1).to_bytes(8, "little") * MIB):
        with segment_of(content) as segment:
            lengths = [chunk.length for chunk in chunks_of(segment)]
        assert sum(lengths) == len(content) and 0 < min(lengths) <= max(lengths) <= 4 * MIB and len(lengths) <= 128


def test_a_shared_disk_carries_what_is_large_until_it_refuses(ends, tmp_path):
    kernel, node = ends
    spool = Spool.new(tmp_path / "cache")
    for each in ends:
        each.stream.spool, each.stream.writes_to_spool = Spool.found(spool.path), True
    for sender, receiver in (ends, ends[::-1]):
        with segment_of(content := random.randbytes(40 * MIB)) as segment:
            sender.stream.send("large", segment.fd)
        assert receiver.take()[1] == content and receiver.read_bytes < MIB and not os.listdir(spool.path)
    spool.remove()
    with segment_of(content := random.randbytes(2 * MIB)) as segment:
        kernel.stream.send("large", segment.fd)
    assert node.take()[1] == content and Spool.found(spool.path) is None


def test_silence_ends_a_stream_unless_there_are_heartbeats(ends):
    kernel, node = ends
    node.stream.beats_every = 0.05
    kernel.reader.patience = node.reader.patience = 1.2
    assert isinstance(node.arrived.get(timeout=30), frames.Silence)
    assert isinstance(kernel.arrived.get(timeout=30), EOFError)
