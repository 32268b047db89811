import pytest

from rollfit.cli import main
from tests.support.servers import fake_vllm


@pytest.fixture(scope="package")
def stand_in():
    with fake_vllm("--max-model-len", 512) as server:
        yield server


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs `rollfit ...` here, and gives its exit status (or one-line error) and its output."""
    for name in ("URL", "STORE", "ADMIN_KEY", "API_KEY"):
        monkeypatch.delenv(f"ROLLFIT_{name}", raising=False)

    def command(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        captured = capsys.readouterr()
        return exit.value.code, captured.out + captured.err

    return command
