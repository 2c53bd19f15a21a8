"""Where the log goes."""

import logging

import pytest

from batchgen.process.logs import logging_to_stderr


@pytest.mark.parametrize("name", ["batchgen", "batchgen_kernels"])
def test_a_command_leaves_the_log_as_it_found_it(name, caplog, capsys):
    caplog.set_level(logging.ERROR, name)
    logger = logging.getLogger(name)
    with logging_to_stderr():
        logger.info("during")
    assert "during" in capsys.readouterr().err
    assert logger.level == logging.ERROR and not logger.handlers
