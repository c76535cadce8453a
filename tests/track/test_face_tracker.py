"""Tests of identity preservation in face tracking across crossings, cuts, gaps, blur and rotation."""

from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from gswap_core import demo
from gswap_core.errors import UserError
from gswap_core.geometry import landmarks
from gswap_core.jobs.faces import identify_faces
from gswap_core.plate import open_plate
from gswap_core.track.preprocess import build_landmark_track, track_face

PERFORMER, BYSTANDER = 0, 1


def compute_center_x_by_frame(landmark_track):
    center_x = landmark_track.landmarks[..., 0].mean(1)
    return dict(zip(landmark_track.frame_numbers.tolist(), center_x.tolist(), strict=True))


def assert_track_positions(landmark_track, expected_x, tolerance=20):
    """Assert that the face center in each tracked frame is within `tolerance` pixels of `expected_x`."""
    for frame_number, x in compute_center_x_by_frame(landmark_track).items():
        assert abs(x - expected_x[frame_number]) < tolerance, f"frame {frame_number}"


def test_closed_eye_is_not_detected_as_second_face(tmp_path):
    """Use the demo plate, in which the networks detect a small false face on a closed eyelid."""
    plate = open_plate(demo.write_plate(tmp_path / "plate.mp4", demo.render_shot(16, 512)))
    assert len(identify_faces(plate).people) == 1


def test_two_people_are_numbered_left_to_right_and_require_selection(render_frame, make_plate):
    clusters = identify_faces(make_plate(render_frame(n, (BYSTANDER, 150), (PERFORMER, 480)) for n in range(4)))
    with pytest.raises(UserError, match=r"choose with `face` among the 2 found: 1 \(frames 0-3"):
        build_landmark_track(clusters, [])
    with pytest.raises(UserError, match="no face 3"):
        build_landmark_track(clusters, [3])
    with pytest.raises(UserError, match="faces 1 and 2 appear in the same frame"):
        build_landmark_track(clusters, [1, 2])
    for face_number, x in ((1, 150), (2, 480)):
        landmark_track = build_landmark_track(clusters, [face_number])
        assert landmark_track.frame_numbers.tolist() == list(range(4)) and not len(landmark_track.untracked_frames)
        assert_track_positions(landmark_track, [x] * 4)


@pytest.mark.parametrize("occluded_person", [PERFORMER, BYSTANDER])
def test_crossing_tracks_preserve_identities(render_frame, make_plate, occluded_person):
    rightward_x, leftward_x = np.linspace(140, 500, 31), np.linspace(500, 140, 31)
    clusters = identify_faces(
        make_plate(
            render_frame(n, (occluded_person, rightward_x[n]), (1 - occluded_person, leftward_x[n])) for n in range(31)
        )
    )
    assert len(clusters.people) == 2
    occluded_track, foreground_track = build_landmark_track(clusters, [1]), build_landmark_track(clusters, [2])
    assert_track_positions(occluded_track, rightward_x)
    assert_track_positions(foreground_track, leftward_x)
    assert {*range(11), *range(21, 31)} <= compute_center_x_by_frame(occluded_track).keys()
    # In frame 15 the face is fully occluded, so tracking it would composite onto the wrong person.
    assert 15 not in compute_center_x_by_frame(occluded_track)
    assert len(foreground_track.frame_numbers) >= 28
    for landmark_track in (occluded_track, foreground_track):
        frame_numbers = landmark_track.frame_numbers.tolist() + landmark_track.untracked_frames.tolist()
        assert sorted(frame_numbers) == list(range(31))


def test_performer_is_reidentified_after_exit_and_reentry(render_frame, make_plate):
    expected_x = np.interp(range(44), [0, 7, 15, 29, 37], [200, 200, -160, -160, 200])
    other_x = np.interp(range(44), [0, 12, 20, 24, 32], [500, 500, 200, 200, 500])
    clusters = identify_faces(
        make_plate(render_frame(n, (PERFORMER, expected_x[n]), (BYSTANDER, other_x[n])) for n in range(44))
    )
    assert len(clusters.people) == 2
    landmark_track = build_landmark_track(clusters, [1])
    assert_track_positions(landmark_track, expected_x)
    assert {*range(11), *range(35, 44)} <= compute_center_x_by_frame(landmark_track).keys()
    assert set(range(18, 27)).isdisjoint(landmark_track.frame_numbers.tolist())
    assert set(range(18, 27)).isdisjoint(landmark_track.untracked_frames.tolist())


@pytest.mark.parametrize("background_seed", [1, 0], ids=["different_background", "same_background"])
def test_different_person_at_same_position_gets_separate_track(render_frame, make_plate, background_seed):
    frames = (
        render_frame(n, (BYSTANDER, 320), background_seed=background_seed)
        if 7 <= n < 20
        else render_frame(n, (PERFORMER, 320))
        for n in range(27)
    )
    clusters = identify_faces(make_plate(frames))
    assert [list(person.landmarks) for person in clusters.people] == [[*range(7), *range(20, 27)], list(range(7, 20))]
    landmark_track = build_landmark_track(clusters, [1])
    assert landmark_track.segment_ids.tolist() == [0] * 7 + [1] * 7
    if background_seed:
        assert not len(landmark_track.untracked_frames)


def test_black_frames_are_neither_interpolated_nor_reported_untracked(render_frame, make_plate):
    landmark_track = track_face(
        make_plate(render_frame(n, (PERFORMER, 320)) * np.uint8(not 6 <= n <= 8) for n in range(15))
    )
    assert landmark_track.frame_numbers.tolist() == [*range(6), *range(9, 15)]
    assert not len(landmark_track.interpolated_frames) and not len(landmark_track.untracked_frames)


@pytest.mark.parametrize(
    ("gap_length", "expected_interpolated", "expected_untracked"), [(3, [5, 6, 7], []), (8, [], list(range(5, 13)))]
)
def test_short_gap_is_interpolated_and_long_gap_is_reported(
    render_frame, make_plate, gap_length, expected_interpolated, expected_untracked
):
    def render_gap_frame(frame_number):
        image = render_frame(frame_number, (PERFORMER, 250 + 3 * frame_number))
        if 5 <= frame_number < 5 + gap_length:
            image[50:190, 210 + 3 * frame_number : 300 + 3 * frame_number] = 110
        return image

    landmark_track = track_face(make_plate(map(render_gap_frame, range(18))))
    assert landmark_track.interpolated_frames.tolist() == expected_interpolated
    assert landmark_track.untracked_frames.tolist() == expected_untracked
    assert_track_positions(landmark_track, 250 + 3 * np.arange(18))


def test_tracker_detects_small_face_in_wide_frame(render_frame, make_plate):
    landmark_track = track_face(make_plate(render_frame(n, (PERFORMER, 1500, 0.5), size=(1920, 540)) for n in range(4)))
    assert landmark_track.frame_numbers.tolist() == list(range(4))
    assert_track_positions(landmark_track, [1500] * 4, 8)


def test_tracker_detects_face_truncated_by_frame_border(render_frame, make_plate):
    landmark_track = track_face(make_plate(render_frame(n, (PERFORMER, 20))[75:] for n in range(8)))
    assert landmark_track.frame_numbers.tolist() == list(range(8))
    assert_track_positions(landmark_track, [20] * 8)


def test_track_continues_through_motion_blur(render_frame, make_plate):
    frames = (cv2.blur(render_frame(n, (PERFORMER, 200 + 12 * n)), (25 if 5 <= n < 11 else 1, 1)) for n in range(16))
    landmark_track = track_face(make_plate(frames))
    assert landmark_track.frame_numbers.tolist() == list(range(16))
    assert_track_positions(landmark_track, 200 + 12 * np.arange(16))


def test_tracker_detects_face_inverted_in_first_frame(render_frame, make_plate):
    landmark_track = track_face(make_plate(render_frame(n, (BYSTANDER, 200))[::-1, ::-1] for n in range(3)))
    assert landmark_track.frame_numbers.tolist() == [0, 1, 2]
    assert_track_positions(landmark_track, [440] * 3)


def test_rotated_anamorphic_video_gives_same_landmarks_as_original(render_frame, make_plate, tmp_path):
    image, path = render_frame(2, (PERFORMER, 200)), tmp_path / "rotated.mov"
    stored_image = np.rot90(cv2.resize(image, (640, 128), interpolation=cv2.INTER_AREA), -1)
    with av.open(path, "w") as container:
        stream = container.add_stream("png", 24, width=128, height=640, pix_fmt="rgb24")
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        stream.set_display_rotation(90)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(stored_image.copy(), "rgb24")) + stream.encode(None))
    expected, actual = (track_face(plate).landmarks for plate in (make_plate([image]), open_plate(path)))
    assert (expected - actual)[..., :2].norm(dim=2).mean() < 1


def test_tracker_rejects_low_contrast_blobs(render_frame, make_plate):
    with pytest.raises(UserError, match="no face was found in frames 0-2"):
        track_face(make_plate(render_frame(n) for n in range(3)))


def test_real_inverted_face_has_no_upright_duplicate(shared_directory, make_plate):
    image = next(open_plate(shared_directory / "clips/grid_speaker.mpg").read_frames()).make_proxy(360)
    center, size = (180, 144), image.shape[1::-1]
    rotations = (cv2.getRotationMatrix2D(center, -min(15 * n, 180), 1) for n in range(20))
    face_landmarks = track_face(make_plate(cv2.warpAffine(image, rotation, size) for rotation in rotations)).landmarks
    assert len(face_landmarks) == 20
    assert (face_landmarks[-8:, landmarks.CHIN, 1] < face_landmarks[-8:, landmarks.FOREHEAD, 1]).all()


def test_tracker_detects_cut_and_two_people_in_real_clip(shared_directory):
    clusters = identify_faces(open_plate(shared_directory / "clips/two_people_cut.mp4", (54, 75)))
    assert clusters.face_tracks.cuts == [59]
    for face_number, x in ((1, 515), (2, 840)):
        landmark_track = build_landmark_track(clusters, [face_number])
        assert landmark_track.frame_numbers.tolist() == list(range(59, 76)) and not len(landmark_track.untracked_frames)
        assert_track_positions(landmark_track, [x] * 76, 30)
