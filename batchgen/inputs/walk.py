"""Walks folders and expands globs. Links are followed, but never in a circle."""

import glob
import heapq
import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path


def walk(top: Path, hidden: tuple[str, ...]) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder once, with its files' names, less those that start with `hidden`.

    A folder is reached by as few links as it can be. A link to a folder above it is passed over.
    """
    waiting, seen = [(0, top, top.resolve())], set()
    while waiting:
        links, folder, real = heapq.heappop(waiting)
        if real in seen:
            continue
        seen.add(real)
        files = []
        with os.scandir(folder) as entries:
            for entry in (entry for entry in entries if not entry.name.startswith(hidden)):
                if entry.is_dir(follow_symlinks=False):
                    heapq.heappush(waiting, (links, folder / entry.name, real / entry.name))
                elif not (entry.is_symlink() and (folder / entry.name).is_dir()):
                    files.append(entry.name)
                elif not real.is_relative_to(target := (folder / entry.name).resolve()):
                    heapq.heappush(waiting, (links + 1, folder / entry.name, target))
        yield folder, files


def expand(pattern: str) -> list[str]:
    """As a recursive `glob.glob`, whose ** would follow a circle of links 40 times round."""
    parts = pattern.split("/")
    if "**" not in parts:
        return glob.glob(pattern)  # noqa: PTH207 (Path.glob takes no absolute pattern)
    index = parts.index("**")
    head, tail = "/".join([*parts[:index], ""]), "/".join(parts[index + 1 :])
    tops, names = glob.glob(head or "./"), []  # noqa: PTH207
    if index == len(parts) - 1:
        names, tail = list(tops) if head else [], "*"
    for top in tops:
        for folder, _ in walk(Path(top), hidden=(".",)):
            names += expand(f"{glob.escape(str(folder))}/{tail}")
    return names


def distinct(paths: Iterable[Path]) -> list[Path]:
    """One path for each file, in sorted order. A file's own name is preferred to a link's."""

    @cache
    def resolve(folder: Path) -> tuple[Path, int]:
        return folder.resolve(), sum(p.is_symlink() for p in (folder, *folder.parents))

    chosen: dict[str, tuple[int, Path]] = {}
    for path in paths:
        (folder, links), is_link = resolve(path.parent), path.is_symlink()
        real = os.path.realpath(path) if is_link else str(folder / path.name)
        rank = (links + is_link, path)
        chosen[real] = min(chosen.get(real, rank), rank)
    return sorted(rank[-1] for rank in chosen.values())
