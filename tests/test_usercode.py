"""Loading the user's files more than once in a program."""

import shutil
from pathlib import Path

import pytest

from covey import usercode


@pytest.mark.parametrize("package", [False, True])
def test_a_helper_that_was_edited_or_is_another_projects_is_imported_again(package):
    (folder := Path("one/rewards").resolve()).mkdir(parents=True)
    if package:
        (folder / "__init__.py").touch()
    (folder / "reward.py").write_text(f"from {'.' * package}bonuses import bonus")

    def bonus(project, text=None):
        if text:
            Path(project, "rewards/bonuses.py").write_text(f"bonus = lambda: {text}")
        return usercode.load(str(Path(project, "rewards/reward.py").resolve()), "bonus")

    first = bonus("one", "1")
    assert first() == 1 and bonus("one") is first
    assert bonus("one", "20")() == 20
    shutil.copytree("one", "two")
    assert bonus("two", "300")() == 300
    assert Path("two/rewards/bonuses.py").resolve() in usercode.imported_with(
        str(Path("two/rewards/reward.py").resolve())
    )
