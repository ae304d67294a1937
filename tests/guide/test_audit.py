import shutil

import pytest
from drawn import THREE_SPECIES
from PIL import Image

from fieldmark import Revision

GOLDEN, RED, SPOTTED = THREE_SPECIES


def test_audit_finds_a_wrong_label_and_a_duplicate_until_each_is_confirmed(
    own_guide, finches, tmp_path, run
):
    root = tmp_path / "photos"
    for label in (RED, SPOTTED):
        (root / label).mkdir(parents=True)
    shutil.copy(finches / "test" / GOLDEN / "0.jpg", root / SPOTTED / "mislabelled.jpg")
    Image.open(finches / "train" / RED / "2.jpg").save(root / RED / "duplicate.jpg", quality=80)
    pooled_regions = set(own_guide.info.regions) - set(own_guide.info.close_ups)
    guide = own_guide.edit_regions(drop=sorted(pooled_regions)).add(root)

    audit = guide.audit()
    (suspect,) = audit.mislabelled
    assert (suspect.photo, suspect.suggested) == (f"{SPOTTED}/mislabelled.jpg", GOLDEN)
    pair = audit.duplicates[0]
    assert (pair.first.photo, pair.second.photo) == (f"train/{RED}/2.jpg", f"{RED}/duplicate.jpg")
    first, *others = guide.audit(top=5).mislabelled
    assert (first, len(others)) == (suspect, 4)

    status, output, _ = run("audit", guide.directory, "--report", tmp_path / "audit.html")
    assert status == 0
    assert "mislabelled.jpg" in output
    assert (tmp_path / "audit.html").read_text().count("data:image/jpeg") >= 5

    decisions = Revision(confirm=[suspect.photo], distinct=[(pair.first.photo, pair.second.photo)])
    final_audit = guide.revise(decisions).audit()
    assert final_audit.mislabelled == []
    assert final_audit.duplicates == audit.duplicates[1:]


def test_a_negative_top_is_rejected(keypoint_guide):
    with pytest.raises(ValueError, match="`top` must be at least 0"):
        keypoint_guide.audit(top=-1)
