"""llama.cpp as an oracle: its converter, its programs and its vocabularies.

Run as a program, this converts checkpoint folders, each to FOLDER/f32.gguf, with no tokenizer.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HOME = Path(__file__).resolve().parents[2] / ".venv" / "llama.cpp"  # from scripts/setup
SOURCE = Path(os.environ.get("LLAMA_CPP_SOURCE", HOME / "source"))
PROGRAMS = Path(os.environ.get("LLAMA_CPP_PROGRAMS", HOME / "programs" / "bin"))

needs_source = pytest.mark.skipif(not SOURCE.is_dir(), reason="llama.cpp's source is not here")


def run(program, *arguments, feed=b""):
    if not (PROGRAMS / program).exists():
        pytest.skip(f"{program} is not here")
    done = subprocess.run(
        [PROGRAMS / program, *map(str, arguments)], input=feed, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def convert(folders):
    """In a process of its own, as the converter brings its own version of the gguf package."""
    done = subprocess.run([sys.executable, __file__, *folders], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-1500:]


def main():
    sys.path[0] = str(SOURCE)
    import convert_hf_to_gguf as converter
    from conversion.base import TextModel

    def without_tokenizer(model, vocab_only):
        model.set_vocab = model._set_vocab_none
        model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])
        prepare_metadata(model, vocab_only)

    prepare_metadata, TextModel.prepare_metadata = TextModel.prepare_metadata, without_tokenizer
    for folder in sys.argv[1:]:
        sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", f"{folder}/f32.gguf"]
        converter.main()


if __name__ == "__main__":
    main()
