import json
import re
import shutil

import pytest

from tests.heavy import test_deepspeed
from tests.heavy.test_trl import CHATS
from tests.support import llama
from tests.support.examples import run_example
from tests.support.pages import DEEPSPEED, blocks, outputs
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_trl_example_resumes(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama.model().save_pretrained("tiny")
    llama.tokenizer().save_pretrained("tiny")
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in CHATS * 9))
    for _ in range(2):
        run_ranks(1, lambda _: run_example("with_trl", "--model", "tiny", "--data", "chats.jsonl"), join=False)
        shutil.rmtree("chat-model/checkpoint-20")
    first, second = re.findall(r"weights: \[.*?\]", capfd.readouterr().out)
    assert first == second


def test_the_deepspeed_example_resumes(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        test_deepspeed.on(2, lambda _: run_example("with_deepspeed"))
    weights = re.findall(r"weights: \[.*?\]", capfd.readouterr().out)
    assert weights == weights[:1] * 4


def test_the_code_of_the_page_on_deepspeed_runs(tmp_path):
    printed = outputs(DEEPSPEED, tmp_path, lambda work: test_deepspeed.on(1, work))
    assert printed == [shown for _, shown in blocks(DEEPSPEED)]
