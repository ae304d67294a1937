from collections import Counter

import numpy as np
import pytest
from PIL import Image
from synthetic_judgments import generate_judgments, sample_coordinates, write_json_lines

import fieldmark


def test_the_initial_metrics_rank_unseen_photos_of_the_same_class_first(finch_guide, finches):
    photo, *others = sorted((finches / "test").glob("*/*"))
    for region in [None, *finch_guide.info.regions]:
        similarities = finch_guide.similarity(photo, others, region)
        assert sorted(np.argsort(-similarities)[:3]) == [0, 1, 2]


def test_similarity_is_symmetric_and_highest_for_the_same_pixels(finch_guide, finches):
    first, second = sorted((finches / "test").glob("*/*"))[:2]
    same, other = finch_guide.similarity(
        first, [np.asarray(Image.open(first)), second.read_bytes()]
    )
    assert same == pytest.approx(0, abs=0.01)
    assert same > other == pytest.approx(finch_guide.similarity(second, [first])[0], rel=1e-3)
    assert finch_guide.similarity(first, []).shape == (0,)


def test_errors_name_the_invalid_argument(finch_guide, finch_photo):
    with pytest.raises(fieldmark.PhotoError, match=r"missing\.jpg"):
        finch_guide.similarity(finch_photo, ["missing.jpg"])
    with pytest.raises(fieldmark.FieldmarkError, match="no region 'antenna'"):
        finch_guide.similarity(finch_photo, [finch_photo], "antenna")


def test_a_survey_is_seeded_and_shows_nine_other_photos_with_the_region(finch_guide):
    questions = list(finch_guide.survey(200, seed=3))
    assert questions == list(finch_guide.survey(200, seed=3)) != list(finch_guide.survey(200))
    assert {question.region for question in questions} == {None, *finch_guide.info.regions}
    id_by_name = {region.name: region.id for region in finch_guide.manifest.regions}
    for question in questions:
        assert len({tile.photo for tile in [question.reference, *question.tiles]}) == 10
        for tile in question.tiles:
            photo = finch_guide.album.get_photo(tile)
            expected = photo.regions[id_by_name[question.region]] if question.region else photo
            assert tile.box == expected.box


def test_a_survey_favors_rarely_judged_photos(own_guide, tmp_path):
    judged = dict(list(sample_coordinates(own_guide).items())[::2])
    path = write_json_lines(tmp_path / "in.jsonl", generate_judgments(judged, 200))
    own_guide.judgments.import_file(path)
    references = [question.reference.photo for question in own_guide.survey(50, regions=[None])]
    assert sum(name in judged for name in references) < 5


def test_a_study_asks_each_grid_in_both_conditions_regardless_of_learning(own_guide, tmp_path):
    questions = list(own_guide.survey(10, study=True))
    grids_by_condition = {"whole": Counter(), "region": Counter()}
    for question in questions:
        grid = tuple(tile.photo for tile in [question.reference, *question.tiles])
        grids_by_condition["region" if question.region else "whole"][grid] += 1
    assert len(grids_by_condition["whole"]) == 10
    assert grids_by_condition["whole"] == grids_by_condition["region"]
    judgments = generate_judgments(sample_coordinates(own_guide), 300)
    own_guide.learn(write_json_lines(tmp_path / "in.jsonl", judgments))
    assert list(own_guide.survey(10, study=True)) == questions
