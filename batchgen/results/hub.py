"""Uploads an exported dataset to the Hugging Face Hub."""

import logging
from pathlib import Path

from batchgen.errors import Failure, Refusal

log = logging.getLogger(__name__)

SHARDS = "data/train-*"


def push(folder: Path, repository: str, public: bool) -> None:
    """Create the repository if need be, and replace its card and its train split."""
    from huggingface_hub import HfApi

    api, again = HfApi(), f"The dataset is in {folder}, and the same command again only pushes it."
    try:
        url = api.create_repo(repository, repo_type="dataset", private=not public, exist_ok=True)
        # A repository that exists keeps its visibility, whatever was asked for.
        is_private = api.dataset_info(url.repo_id).private
        if not (is_private or public):
            raise Refusal(
                f"{url.repo_id} exists and is public, so nothing was pushed. Make it private, name "
                f"another, or add --public. {again}"
            )
        if is_private and public:
            log.warning("%s exists and stays private. Change that in its settings", url.repo_id)
        api.upload_folder(
            repo_id=url.repo_id,
            repo_type="dataset",
            folder_path=folder,
            allow_patterns=[SHARDS, "README.md"],
            delete_patterns=[SHARDS],
            commit_message="Upload a dataset made with batchgen",
        )
    except Refusal:
        raise
    except Exception as error:  # Its HTTP and Xet clients each have errors of their own.
        raise Failure(
            f"Can't push to {repository}: {' '.join(str(error).split()) or repr(error)}\n"
            f"A push needs the network and a token with write access, from `hf auth login` or "
            f"HF_TOKEN. {again}"
        ) from error
    log.info("Pushed to %s, which is %s", url, "private" if is_private else "public")
