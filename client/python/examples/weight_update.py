"""A trainer updates the weights of a running language model server: python weight_update.py [MODEL]

MODEL is a folder or a name on the Hugging Face hub; by default distilbert/distilgpt2.
"""

import multiprocessing
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorferry

TEXT = "The ferry carries tensors from the trainer to the server."
PATIENCE = 300


def logits_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        return model.eval()(tokens).logits


def serve(name: str) -> None:
    """Answer requests until their queue ends, and take new weights between them."""
    torch.set_num_threads(1)
    model, version = AutoModelForCausalLM.from_pretrained(name), 0
    with tensorferry.connect() as client:
        weights, prompts = client.receiver("topic/weights"), client.receiver("queue/prompts")
        while True:
            if weights in tensorferry.wait([weights, prompts]):
                with weights.recv() as update:
                    update.read_into(model.state_dict())
                    version = update.version
                continue
            try:
                with prompts.recv() as request:
                    request.reply({"logits": logits_of(model, request.torch()), "version": version})
            except tensorferry.EndOfQueue:
                return


def train(name: str) -> None:
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(name)
    tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    with tensorferry.connect() as client:
        weights, prompts = client.sender("topic/weights"), client.sender("queue/prompts")

        def compare() -> float:
            with prompts.request(tokens, PATIENCE) as reply:
                answer = reply.torch()
            difference = (answer["logits"] - logits_of(model, tokens)).abs().max().item()
            print(f"server at version {answer['version']}: logits differ by {difference:.3g}")
            return difference

        for step in (1, 2):
            optimizer.zero_grad()
            model.train()(tokens, labels=tokens).loss.backward()
            optimizer.step()
            assert compare() > 0
            # The embedding and the output layer are tied, so their bytes go once.
            weights.post(model.state_dict(), version=step).await_readers(1, PATIENCE)
            assert compare() == 0
        prompts.finish()
    print("the trainer and the server give the same logits")


if __name__ == "__main__":
    model_name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
    with tensorferry.local_broker("1GiB"):
        server = multiprocessing.Process(target=serve, args=(model_name,), daemon=True)
        server.start()
        train(model_name)
        server.join()
