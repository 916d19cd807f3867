"""What one call does to its process never reaches the next score."""

import pytest

from tests.rewarder.support import (
    outcomes,
    scorer_of,
)

RUNS_CODE = """
    import os, sys
    home = os.getcwd()
    {kind} f(completion):
        print("scoring")
        sys.stderr.write("")
        assert sys.stdin.read() == "" and os.getcwd() == home
        exec(completion, dict(os=os, sys=sys))
        return len(completion)
"""


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_forks_and_streams_do_not_reach_the_next_score(plugin, kind):
    harmless = [
        "os.fork()",
        "os.fork(); os.fork()",
        "assert os.waitpid(os.fork() or sys.exit(3), 0)[1] == 3 << 8",
        "sys.stdout.close(); sys.stdin.close(); sys.stderr = None",
        "os.write(1, bytes(64)); os.write(2, b'.')",
    ]
    if kind == "def":  # async calls overlap, so they share descriptors and the folder
        harmless += ["os.closerange(0, 64)", "os.chdir('/')"]
    completions = [text + " " * n for n, each in enumerate(harmless) for text in (each, "pass")]
    with scorer_of(plugin(RUNS_CODE.format(kind=kind)), processes=1) as scorer:
        assert outcomes(scorer, completions * 2) == [len(text) for text in completions] * 2


def test_a_call_that_ends_or_garbles_its_process_fails_alone(plugin):
    completions = [
        "os.fork() and os._exit(5)",
        "pass",
        "os.write(200, bytes(64))",
        "pass ",
        "exit()",
        "",
    ]
    with scorer_of(plugin(RUNS_CODE.format(kind="def")), processes=1) as scorer:
        found = outcomes(scorer, completions)
    assert found[1::2] == [4, 5, 0]
    assert all(isinstance(error, str) for error in found[::2])


CAPTURES = """
    import asyncio, contextlib, io, os, tempfile, time

    def in_a_thread(text):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            time.sleep(0.01)
            print(text, end="")
        return len(out.getvalue())

    async def thread(completion):
        return await asyncio.to_thread(in_a_thread, completion)

    async def stream(completion):
        with contextlib.redirect_stdout(io.StringIO()) as out:
            await asyncio.sleep(0)
            print(completion, end="")
        return len(out.getvalue())

    async def descriptor(completion):
        with tempfile.TemporaryFile() as out:
            os.dup2(out.fileno(), 1)
            await asyncio.sleep(0)
            os.write(1, completion.encode())
            return os.fstat(out.fileno()).st_size

    async def folder(completion):
        with tempfile.TemporaryDirectory() as own:
            os.chdir(own)
            await asyncio.sleep(0)
            os.mkdir(completion)
            return len("".join(os.listdir(own)))
"""


@pytest.mark.parametrize("function", ["thread", "stream", "descriptor", "folder"])
def test_async_calls_never_get_each_others_streams_or_folder(plugin, function):
    with scorer_of(plugin(CAPTURES)[:-1] + function, processes=1) as scorer:
        for _ in range(2):
            assert outcomes(scorer, ["a", "bb", "cccc"]) == [1, 2, 4]


def test_code_left_running_in_a_thread_cannot_print_into_the_next_score(plugin):
    name = plugin("""
        import contextlib, io, threading, time
        def f(completion):
            with contextlib.redirect_stdout(io.StringIO()) as out:
                run = threading.Thread(target=exec, args=(completion, {"time": time}), daemon=True)
                run.start()
                run.join(0.5)
            return -1 if run.is_alive() else len(out.getvalue())
    """)
    completions = ["while True: print(1); time.sleep(0.001)", "time.sleep(0.02); print(7)"]
    with scorer_of(name, processes=1) as scorer:
        assert outcomes(scorer, completions) == [-1, 2]


def test_a_function_may_use_multiprocessing(plugin):
    name = plugin("""
        import multiprocessing
        def size(text): return len(text)
        def f(completion):
            with multiprocessing.get_context(completion).Pool(1) as pool:
                return pool.apply(size, [completion])
    """)
    with scorer_of(name, processes=1) as scorer:
        assert outcomes(scorer, ["fork", "spawn", "fork"]) == [4, 5, 4]
