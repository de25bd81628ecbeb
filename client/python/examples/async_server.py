"""An asyncio server that answers many requests at once, in any order: python async_server.py"""

import asyncio
import multiprocessing

import numpy

import tensorferry

REQUESTS = 100


async def answer(request: tensorferry.Message) -> None:
    with request:  # If this fails, the queue delivers the request again.
        job = request.numpy()
        await asyncio.sleep(job["delay"])
        await request.reply_async(job["matrix"] @ job["matrix"].T)


async def serve() -> None:
    with tensorferry.connect() as client:
        answering = set()
        async for request in client.receiver("queue/gram"):
            task = asyncio.create_task(answer(request))
            answering.add(task)
            task.add_done_callback(answering.discard)


async def ask(sender: tensorferry.Sender, seed: int) -> None:
    random = numpy.random.default_rng(seed)
    matrix = random.standard_normal((16, 64))
    job = {"matrix": matrix, "delay": random.uniform(0, 0.1)}
    with await sender.request_async(job, timeout=60) as reply:
        numpy.testing.assert_allclose(reply.numpy(), matrix @ matrix.T)


async def ask_all() -> None:
    with tensorferry.connect() as client:
        sender = client.sender("queue/gram")
        await asyncio.gather(*(ask(sender, seed) for seed in range(REQUESTS)))
        await sender.finish_async()
    print(f"{REQUESTS} requests got the right replies")


def run_server() -> None:
    asyncio.run(serve())


if __name__ == "__main__":
    with tensorferry.local_broker("64MiB"):
        server = multiprocessing.Process(target=run_server, daemon=True)
        server.start()
        asyncio.run(ask_all())
        server.join()
