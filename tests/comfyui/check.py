"""Compares a real ComfyUI server's results with and without attnd, on the CPU and on loopback.

    python tests/comfyui/check.py FOLDER [--pose-as gfx1030] [-- FLAG_FOR_RUN ...]

This Python needs attnd and ComfyUI's requirements. The node is installed in a temporary folder."""

import argparse
import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

JOBS = ("unet", "flux", "wan", "training")
# Of the largest value. Both sides are in float32, and differ only in the order of their sums.
BOUND = 1e-4
TRAINING = {
    "batch_size": 1, "grad_accumulation_steps": 1, "steps": 2, "learning_rate": 0.01, "rank": 2,
    "optimizer": "SGD", "loss_function": "MSE", "seed": 0, "training_dtype": "fp32", "lora_dtype": "fp32",
    "quantized_backward": False, "algorithm": "LoRA", "gradient_checkpointing": True, "checkpoint_depth": 1,
    "offloading": False, "existing_lora": "[None]", "bucket_mode": False, "bypass_mode": False,
}  # fmt: skip


def workflow(job, with_node, path):
    """Decodes a latent, encodes that, samples and decodes; or trains a LoRA."""
    source = "Attnd" if with_node else "TinyModels"
    model, vae, prompt, latent = [source, 0], [source, 1], ["TinyModels", 2], ["TinyModels", 3]
    nodes = {"TinyModels": {"kind": "unet" if job == "training" else job}}
    if with_node:
        nodes["Attnd"] = {"model": ["TinyModels", 0], "vae": ["TinyModels", 1]}
    if job == "training":
        nodes["TrainLoraNode"] = {"model": model, "latents": latent, "positive": prompt, **TRAINING}
    else:
        nodes["VAEDecode first"] = {"samples": latent, "vae": vae}
        nodes["VAEEncode"] = {"pixels": ["VAEDecode first", 0], "vae": vae}
        nodes["KSampler"] = {
            "model": model, "positive": prompt, "negative": prompt, "latent_image": ["VAEEncode", 0],
            "seed": 0, "steps": 2, "cfg": 2, "sampler_name": "euler", "scheduler": "simple", "denoise": 0.5,
        }  # fmt: skip
        nodes["VAEDecode"] = {"samples": ["KSampler", 0], "vae": vae}
    nodes["Record"] = {"result": [list(nodes)[-1], 0], "path": str(path)}
    return {name: {"class_type": name.split()[0], "inputs": inputs} for name, inputs in nodes.items()}


class Server:
    def __init__(self, main, base, launcher, flags):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.base, self.served, self.log = base, 0, base / "log"
        flags = [*flags, "--listen=127.0.0.1", f"--port={self.port}", f"--base-directory={base}"]
        flags += ["--disable-api-nodes", f"--front-end-root={base}", "--database-url=sqlite:///:memory:"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen([sys.executable, *launcher, main, *flags], stdout=log, stderr=log)

    def ask(self, path, body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body))
            return json.load(connection.getresponse())

    def wait_for(self, path):
        while True:
            assert self.process.poll() is None, self.log.read_text()
            with contextlib.suppress(ConnectionRefusedError):
                if answer := self.ask(path):
                    return answer
            time.sleep(0.5)

    def run(self, job, with_node=False):
        """The result, and how many calls attnd served for it."""
        self.wait_for("/prompt")
        queued = self.ask("/prompt", {"prompt": workflow(job, with_node, self.base / "result")})
        assert "prompt_id" in queued, queued
        (history,) = self.wait_for(f"/history/{queued['prompt_id']}").values()
        assert "Record" in history["outputs"], self.log.read_text()
        before, (self.served,) = self.served, history["outputs"]["Record"]["served"]
        return np.fromfile(self.base / "result", np.float32), self.served - before

    def close(self):
        self.process.send_signal(signal.SIGINT)
        self.process.wait()
        lines = dict.fromkeys(self.log.read_text().splitlines())
        print(*(f"    {x}" for x in lines if "attention" in x or "attnd: " in x or "AMD arch" in x), sep="\n")


def compare(title, expected, got, is_served=True):
    error, served = np.abs(got[0] - expected[0]).max() / np.abs(expected[0]).max(), got[1]
    print(f"{title}: {served} calls served, off by {error:.1e}", flush=True)
    assert expected[0].std() > 0 and expected[1] == 0
    assert error <= BOUND and (served > 0) == is_served


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("flags", nargs="*", help="ComfyUI's, for the server under python -m attnd run")
    parser.add_argument("--pose-as", default="", metavar="CHIP")
    parsed = parser.parse_intermixed_args()
    os.environ.update(POSE_AS=parsed.pose_as, ATTND_DEVICE="cpu")
    program, flags = parsed.folder / "main.py", [] if parsed.pose_as else ["--cpu"]

    with tempfile.TemporaryDirectory(prefix="Comfy \u00fc\u7d75 ") as name:
        base, expected = Path(name), {}
        shutil.copytree(Path(__file__).with_name("tiny_models"), base / "custom_nodes" / "tiny_models")
        subprocess.run([sys.executable, "-m", "attnd", "comfyui", base], check=True)
        with contextlib.closing(Server(program, base, [], flags)) as server:
            for job in JOBS:
                expected[job] = server.run(job)
                compare(f"{job}, with the node", expected[job], server.run(job, with_node=True))
                compare(f"{job}, without it again", expected[job], server.run(job), is_served=False)
        with contextlib.closing(
            Server(program, base, ["-m", "attnd", "run"], flags + parsed.flags)
        ) as server:
            for job in JOBS:
                compare(f"{job}, under run", expected[job], server.run(job))


if __name__ == "__main__":
    main()
