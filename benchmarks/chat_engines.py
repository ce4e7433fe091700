"""Check that a tuned chatbot gives the same greedy replies in llama.cpp and Ollama, by the recipes of docs/models.md.

Both servers are started here, on loopback. `--llama` is the folder of llama.cpp's programs, `--source` that of its
source, and `--ollama` Ollama's program. This interpreter needs the requirements of llama.cpp's converter.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

from common import arguments, header, row, verdict

import gpt2nb

MANUAL = (Path(__file__).resolve().parents[1] / "docs/models.md").read_text("utf-8")
MODELFILES = re.findall(r"(?s)```text\n(FROM .*?)```", MANUAL)
MODELS = ["distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
DIALOGUES = [[f"One {drink}, please.", f"Here is your {drink}."] for drink in ("tea", "coffee", "juice", "milk")]
QUESTIONS = ["One lemonade, please.", "One cocoa, please.", "Is there any tea?"]
TOKENS = 16
PATIENCE_SECONDS = 120
direct = build_opener(ProxyHandler({}))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(command: list, port: int, environment: dict[str, str] | None = None) -> Iterator[None]:
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(PATIENCE_SECONDS):
                with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/v1/models"):
                    break
                time.sleep(1)
            yield
        finally:
            server.terminate()


def replies(port: int) -> list[str]:
    found = []
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        body = {"model": "my-model", "messages": messages, "temperature": 0, "max_tokens": TOKENS}
        address = f"http://127.0.0.1:{port}/v1/chat/completions"
        with direct.open(Request(address, json.dumps(body).encode(), {"Content-Type": "application/json"})) as answer:
            found.append(json.load(answer)["choices"][0]["message"]["content"].strip())
    return found


def in_llama_cpp(programs: Path) -> list[str]:
    port = free_port()
    command = [programs / "llama-server", "-m", "my-model.gguf", "--jinja", "--host", "127.0.0.1", "--port", str(port)]
    with serving([*command, "--threads", "1"], port):
        return replies(port)


def in_ollama(program: Path, modelfile: str) -> list[str]:
    port = free_port()
    Path("Modelfile").write_text(modelfile + "PARAMETER num_thread 1\n", "utf-8")
    environment = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": os.getcwd()}
    with serving([program, "serve"], port, environment):
        subprocess.run(
            [program, "create", "my-model", "-f", "Modelfile"], env=environment, check=True, capture_output=True
        )
        return replies(port)


def main() -> None:
    options = arguments(__doc__, llama="llama.cpp/build/bin", source="llama.cpp", ollama="ollama")
    programs, source, ollama = (Path(each).resolve() for each in (options.llama, options.source, options.ollama))
    header("Model", "Engine", "Same replies", "")
    for name, modelfile in zip(MODELS, MODELFILES):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            settings = {"lora": 4, "steps": 12, "batch_size": 1, "validation": 0, "prompt": False, "progress": False}
            gpt2nb.finetune(name, gpt2nb.read_dialogues(DIALOGUES), **settings).model.save("my-model", dtype="fp16")
            ours = gpt2nb.load("my-model").ask(QUESTIONS, max_new_tokens=TOKENS)
            convert = [source / "convert_hf_to_gguf.py", "my-model", "--outfile", "my-model.gguf", "--outtype", "f32"]
            subprocess.run([sys.executable, *convert], check=True, capture_output=True)
            for engine, texts in {"llama.cpp": in_llama_cpp(programs), "Ollama": in_ollama(ollama, modelfile)}.items():
                same = sum(one == other for one, other in zip(ours, texts))
                row(name, engine, f"{same} of {len(ours)}", f"{verdict(texts == ours)}: {texts}")
            os.chdir(Path(folder).parent)


if __name__ == "__main__":
    main()
