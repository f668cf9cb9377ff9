"""Photos through ResNet-50 on an NVIDIA host, as whole commands, beside a PyTorch DataLoader.

    python -m benchmarks.gpu_job [--photos N] [--rounds N] [--only RUNNER...]

It needs PyTorch with CUDA, torchvision and Redis. A first round fills the caches.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torchvision import datasets, models
from torchvision import transforms as steps

DISTINCT = 500
RUNNERS = "DataLoader", "one process", "running worker", "--workers 1"


def data_loader(weights: str, folder: str, out: str) -> None:
    """What a careful user writes: a worker for each core, and uint8 through pinned memory."""
    cut = steps.Compose([steps.Resize(256), steps.CenterCrop(224), steps.PILToTensor()])
    photos = datasets.ImageFolder(folder, cut)
    cores = len(os.sched_getaffinity(0))
    batches = iter(torch.utils.data.DataLoader(photos, 64, num_workers=cores, pin_memory=True))
    with torch.device("meta"):
        model = models.resnet50().eval()
    model.load_state_dict(torch.load(weights), assign=True)
    normalise = steps.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    with torch.inference_mode():
        tops = [model(normalise(x.cuda(non_blocking=True) / 255)).topk(5) for x, _ in batches]
        scores, indices = (torch.cat(parts).tolist() for parts in zip(*tops, strict=True))
    with open(out, "w") as file:
        for (path, _), top, score in zip(photos.samples, indices, scores, strict=True):
            print(json.dumps({"file": path, "top5": top, "scores": score}), file=file)


def main() -> None:
    import edgepool
    from benchmarks import job_inputs
    from benchmarks.commands import RUN
    from benchmarks.gpu_models import classifier
    from benchmarks.jobs import agreement, results
    from benchmarks.timing import seconds

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=RUNNERS, default=RUNNERS)
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name(), "with", len(os.sched_getaffinity(0)), "cores")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model, weights, photos = folder / "model.onnx", folder / "weights.pt", folder / "photos"
        torch.save(classifier("resnet50", model).state_dict(), weights)
        originals = sorted(job_inputs.photos(DISTINCT, "500x375").iterdir())
        (photos / "all").mkdir(parents=True)
        for number in range(arguments.photos):
            (photos / f"all/{number:07}.jpg").write_bytes(originals[number % DISTINCT].read_bytes())
        run = [*RUN, model, photos, "--preprocess=imagenet", "--top-k=5"]
        commands = {
            "DataLoader": [sys.executable, "-m", "benchmarks.gpu_job", "peer", weights, photos],
            "one process": [*run, "-o"],
            "--workers 1": [*run, "--workers=1", "-o"],
        }
        if "running worker" in arguments.only:
            pool = stack.enter_context(edgepool.Pool.local(workers=1))
            commands["running worker"] = [*run, f"--pool={pool.url}", "-o"]
        outs = {name: folder / f"{at}.jsonl" for at, name in enumerate(arguments.only)}

        def timed(name: str) -> float:
            command = [*commands[name], outs[name]]
            return seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))

        cold, *rounds = [{name: timed(name) for name in outs} for _ in range(arguments.rounds + 1)]
        first = arguments.only[0]
        for name, out in outs.items():
            taken = statistics.median(round[name] for round in rounds)
            ratio = statistics.median(round[first] / round[name] for round in rounds)
            print(
                f"{name:15}{taken:6.2f} s {arguments.photos / taken:6,.0f} photos/s "
                f"{ratio:5.2f} x {first}, first run {cold[name]:.1f} s, "
                f"{agreement(results(outs[first]), results(out))}"
            )


if __name__ == "__main__":
    data_loader(*sys.argv[2:]) if sys.argv[1:2] == ["peer"] else main()
