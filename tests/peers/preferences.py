"""DPO with LoRA beside TRL: a section of speed.py. Run alone, it is TRL's side."""

import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import BINARY, SMOLLM2, json_lines, table, tilegrad
from fine_tuning import chat_file, median, ratio, series, timed

PAIRS, CHECKED_PAIRS, CHECKED_STEPS, RATE = 100, 8, 4, 2e-4
TRAIN = f"train --lr {RATE} --val-fraction 0 --sample-every 0 --device cpu --json"


def with_trl(data: str, adapters: str, batch_size: int, epochs: int) -> dict[str, Any]:
    """In f32 and without recomputation, which are its fastest on a CPU. Loading and tokenising are not timed."""
    import resource

    import torch
    from datasets import Dataset
    from peft import LoraConfig, PeftModel
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    model: Any = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as work:
        settings = DPOConfig(
            work,
            per_device_train_batch_size=batch_size,
            num_train_epochs=epochs,
            learning_rate=RATE,
            lr_scheduler_type="constant",
            adam_beta2=0.95,
            bf16=False,
            gradient_checkpointing=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
        )
        trainer = DPOTrainer(
            PeftModel.from_pretrained(model, adapters, is_trainable=True) if adapters else model,
            args=settings,
            train_dataset=Dataset.from_list([json.loads(line) for line in Path(data).read_text().splitlines()]),
            processing_class=AutoTokenizer.from_pretrained(SMOLLM2),
            peft_config=None if adapters else LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
        )
        trainer.remove_callback(type(trainer.callback_handler.callbacks[-1]))  # it prints each step
        start = time.perf_counter()
        trainer.train()
    steps = [line for line in trainer.state.log_history if "loss" in line]
    mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return {"seconds": time.perf_counter() - start, "mib": mib, "steps": steps}


def trl(data: Path, adapters: str = "", batch_size: int = 4, epochs: int = 1) -> dict[str, Any]:
    return json_lines(sys.executable, __file__, json.dumps([str(data), adapters, batch_size, epochs]))[-1]


def write_pairs(path: Path, count: int) -> Path:
    """As plain texts, which both sides turn into the same tokens."""
    rows = json.loads(chat_file("preferences.json").read_text())[:count]
    prompts = ["".join(f"{row[part]}\n" for part in ["instruction", "input"] if row[part]) for row in rows]
    pairs = [
        {"prompt": p, "chosen": row["chosen"], "rejected": row["rejected"]}
        for p, row in zip(prompts, rows, strict=True)
    ]
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return path


def differences(work: Path) -> list[float]:
    """Both go on from the same adapters, with all the pairs in each step, so that their order has no part."""
    data = write_pairs(work / "few.jsonl", CHECKED_PAIRS)
    tilegrad(
        f"train --model {SMOLLM2} --lora-rank 8 --data tales --steps 1 --val-fraction 0 --device cpu --out {work}/run"
    )
    tilegrad(f"export --model {work}/run --format peft --out {work}/start")
    flags = f"--model {work}/start --batch-size {CHECKED_PAIRS} --steps {CHECKED_STEPS} --data"
    ours, theirs = timed(BINARY, f"{TRAIN} {flags}", data), trl(data, f"{work}/start", CHECKED_PAIRS, CHECKED_STEPS)
    pairs = [
        list(zip(series(ours, "step", own), (step[other] for step in theirs["steps"]), strict=True))
        for own, other in [("loss", "loss"), ("margin", "rewards/margins"), ("grad_norm", "grad_norm")]
    ]
    return [*(max(abs(a - b) for a, b in some) for some in pairs[:2]), max(abs(a / b - 1) for a, b in pairs[2])]


def preferences(rounds: int) -> str:
    with tempfile.TemporaryDirectory() as work:
        loss, margin, norm = differences(Path(work))
        data, ours, theirs = write_pairs(Path(work) / "pairs.jsonl", PAIRS), [], []
        for _ in range(rounds):
            ours.append(timed(BINARY, f"{TRAIN} --model {SMOLLM2} --lora-rank 8 --epochs 1 --data", data))
            theirs.append(trl(data))
    own, other = (f"{median(runs, 'seconds'):.1f} s, {median(runs, 'mib'):.0f} MiB" for runs in [ours, theirs])
    rows = [
        [f"One pass over {PAIRS} pairs, four a step", own],
        ["The same in TRL", f"{other}: **{ratio(theirs, ours):.2f}×** as long"],
        [f"The most that {CHECKED_STEPS} steps differ from TRL's: in loss; in margin", f"{loss:.0e}; {margin:.0e}"],
        ["In the gradient's norm, as a share", f"{norm:.0e}"],
    ]
    return table(["SmolLM2-135M, LoRA rank 8", "Measured"], rows)


if __name__ == "__main__":
    print(json.dumps(with_trl(*json.loads(sys.argv[1]))))
