from acot.config import Config
from acot.data.prepare import prepare_training_data
from tests.data.builders import edit_info, write_lerobot


def make_segment(text, start, success, end):
    return {
        "instruction": text,
        "start_frame_index": start,
        "success_frame_index": success,
        "end_frame_index": end,
    }


def test_subtask_sampling_skips_gaps_and_truncates_long_resets(tmp_path):
    root = write_lerobot(tmp_path, "v3.0", lengths=(3, 220))
    segments = [
        make_segment("pick", 2, 5, 10),
        make_segment("Return home", 10, 101, 110),
        make_segment("reset", 110, 200, 220),
    ]
    edit_info(root, instruction_segments={"1": segments})
    data = prepare_training_data(Config(data={"path": root, "held_out": 0, "sample": "subtasks"}))
    expected = [0, 1, 2, *(3 + frame for frame in (*range(2, 6), *range(10, 56), *range(110, 201)))]
    assert sorted(data.mixture.sample_frames(0, range(len(expected)))) == expected
    assert len(data.training) == 223
