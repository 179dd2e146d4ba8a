import pyarrow as pa
from threadpoolctl import threadpool_info

from datamodules.utils.threads import in_threads, thread_count, using_threads


def test_a_limit_binds_the_libraries_inside_its_block_only():
    before = thread_count(), pa.cpu_count()
    with using_threads(3):
        assert (thread_count(), pa.cpu_count()) == (3, 3)
        assert {pool["num_threads"] for pool in threadpool_info()} == {3}
    assert (thread_count(), pa.cpu_count()) == before


def test_work_on_threads_comes_back_in_order_and_starts_no_threads_of_its_own():
    with using_threads(3):
        pieces = in_threads(lambda start, stop: (range(start, stop), thread_count()), 100, grain=7)
    assert [number for numbers, _ in pieces for number in numbers] == list(range(100))
    assert len(pieces) > 1 and {threads for _, threads in pieces} == {1}
