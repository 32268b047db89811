"""The weights that a job has sent to its servers, which stay in its folder."""

SHARE = 8  # the tokens that each of three versions samples of a lingering reply


def weights_of(folder, version):
    return folder / f"weights-{version}"


def newest_version(folder):
    return max(int(path.name.removeprefix("weights-")) for path in folder.glob("weights-*"))
