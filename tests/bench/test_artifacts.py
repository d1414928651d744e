"""The benchmark of artifacts calls functions of the command line, and breaks if they change."""

from tests.bench import artifacts


def test_the_benchmark_takes_a_small_file_there_and_back(capsys):
    artifacts.main(2)  # This compares the file that came back with the expected one.
    assert "| Daemon to command |" in capsys.readouterr().out
