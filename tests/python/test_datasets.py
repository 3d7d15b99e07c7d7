"""The motorcycle, and files as people really save them."""

import numpy as np
import pytest

from fatops import datasets

POINTS = np.array([[0.5, -1.25, 2.0], [3.0, 4.5, -6.0], [7.0, 8.0, 9.75]])
HEADER = "ply\nformat {} 1.0\ncomment Größe\nelement vertex 3\n{}end_header\n"
XYZ = "property float x\nproperty float y\nproperty float z\n"
ASCII_PLY = (HEADER.format("ascii", XYZ) + "0.5 -1.25 2\n3 4.5 -6\n7 8 9.75\n").encode()
BINARY_PLY = HEADER.format("binary_little_endian", XYZ).encode() + POINTS.astype("<f4").tobytes()
FACES = b"element face 1\nproperty list uchar int vertex_indices\n"
GREY = np.array([[0, 51, 102], [153, 204, 255]], np.uint8)


@pytest.fixture
def pillow():
    return pytest.importorskip("PIL.Image")


def read_content(tmp_path, content):
    (tmp_path / "cloud.ply").write_bytes(content)
    return datasets.read_points(tmp_path / "cloud.ply")


def test_motorcycle_is_in_metres_and_coloured_by_the_photo():
    pytest.importorskip("skimage")
    photo = datasets.motorcycle_photo()
    points, colours = datasets.motorcycle_scan()
    assert photo.shape == (500, 741, 3)
    assert points.shape == colours.shape == (343274, 3)
    assert photo.dtype == points.dtype == colours.dtype == np.float32
    assert (photo.min(), photo.max()) == (0, 1)
    assert 2 < points[:, 2].min() < points[:, 2].max() < 5.1
    columns, rows = np.rint(points[:, :2] / points[:, 2:] * 994.978 + [311.193, 254.877]).astype(int).T
    np.testing.assert_array_equal(photo[rows, columns], colours)


PLY_FORMS = {
    "ascii": ASCII_PLY,
    "binary": BINARY_PLY,
    "big endian": HEADER.format("binary_big_endian", XYZ.replace("float", "double")).encode()
    + POINTS.astype(">f8").tobytes(),
    "byte-order mark and CRLF": b"\xef\xbb\xbf" + ASCII_PLY.replace(b"\n", b"\r\n"),
    "UTF-16": ASCII_PLY.replace(b"\n", b"\r\n").decode().encode("utf-16"),
    "big-endian UTF-16": b"\xfe\xff" + ASCII_PLY.decode().encode("utf-16-be"),
    "a name with spaces": ASCII_PLY.replace(b"end_header", b"element e 0\nproperty int scan angle\nend_header"),
    "Microsoft's NaN rows": ASCII_PLY.replace(b"vertex 3", b"vertex 5") + b"1.#QNAN0 -1.#IND 1.#INF\n-nan(ind) 0 0\n",
    "CR": ASCII_PLY.replace(b"\n", b"\r"),
    "binary under a CRLF header": BINARY_PLY.replace(b"\n", b"\r\n"),
    "blank lines": ASCII_PLY.replace(b"\n", b" \n\n"),
    "decimal commas": ASCII_PLY.replace(b".", b","),
    "NaN row": ASCII_PLY.replace(b"vertex 3", b"vertex 4") + b"nan 0 0\n",
    "faces after": ASCII_PLY.replace(b"end_header", FACES + b"end_header") + b"3 0 1 2\n",
    "binary faces before": BINARY_PLY.replace(b"element vertex", FACES + b"element vertex").replace(
        b"end_header\n", b"end_header\n\x0a" + bytes(40)
    ),
    "extra columns first": HEADER.format("ascii", "property uchar red\n" + XYZ).encode()
    + b"9 0.5 -1.25 2\n9 3 4.5 -6\n9 7 8 9.75",
}


@pytest.mark.parametrize("form", PLY_FORMS)
def test_ply_forms_give_the_same_points(tmp_path, form):
    np.testing.assert_array_equal(read_content(tmp_path, PLY_FORMS[form]), POINTS)


REFUSED_CONTENT = {
    "it is empty": b"",
    "raw float32 values must be named .bin": POINTS.astype("<f4").tobytes(),
    "no end_header": ASCII_PLY[:40],
    "promises 3 vertices, and 2 follow": BINARY_PLY[:-1],
    "promises 9000000000000 vertices": ASCII_PLY.replace(b"vertex 3", b"vertex 9000000000000"),
    "vertex 1 must be 3 numbers": ASCII_PLY.replace(b"4.5", b"tall"),
    "vertex 3 must be 3 numbers, got '3 0 1 2'": ASCII_PLY.replace(b"vertex 3", b"vertex 4") + b"3 0 1 2\n",
    "vertex 2 must be 3 numbers, got '7,000": ASCII_PLY.replace(b"7 8", b"7,000 8"),
    "written in text mode": (BINARY_PLY[:-12] + b"\n\0\0\x41" * 3).replace(b"\n", b"\r\n"),
    "header is damaged": b"\x93NUMPY\x01\x00\x04\x00{'d\n",
    "properties x, y and z": ASCII_PLY.replace(b"float z", b"float w"),
    "unknown type 'quad'": ASCII_PLY.replace(b"float z", b"quad z"),
    "malformed line": ASCII_PLY.replace(b"vertex 3", b"vertex -3"),
    "not a zip file": b"PK\x03\x04 and no more",
}


@pytest.mark.parametrize("cause", REFUSED_CONTENT)
def test_bad_content_is_refused_with_file_and_cause(tmp_path, cause):
    with pytest.raises(ValueError, match=rf"cloud\.ply: .*{cause}"):
        read_content(tmp_path, REFUSED_CONTENT[cause])


TEXT = "0.5 -1.25 2\n3 4.5 -6\n7 8 9.75\n"
TEXT_FORMS = {
    "spaces": TEXT,
    "aligned": "  " + TEXT.replace(" ", " \t  "),
    "tabs and an empty cell": "0.5\t-1.25\t2\ta b\n3\t4.5\t-6\t\n7\t8\t9.75\tc\n",
    "commas": TEXT.replace(" ", ","),
    "commas and spaces": TEXT.replace(" ", ", "),
    "decimal commas": TEXT.replace(".", ","),
    "a German spreadsheet": "\ufeffScan 1;;\r\nX;Y;Z\r\n;;\r\n" + TEXT.replace(".", ",").replace(" ", ";"),
    "quoted decimal commas": '"0,5","-1,25",2\n3,"4,5",-6\n7,8,"9,75"',
    "comments": "# 1 2 3\n" + TEXT + "\n// the end\n",
    "a count first": "3\n" + TEXT,
    "CloudCompare": "//X Y Z Intensity\n3\n" + TEXT.replace("\n", " 77\n"),
    "named columns": "name,Z (m),X (m),Y (m)\na,2,0.5,-1.25\nb,-6,3,4.5\nc,9.75,7,8\n",
    "pandas, with a missing value": ",x,y,z\n0,0.5,-1.25,2\n1,,1,1\n2,3,4.5,-6\n3,7,8,9.75\n",
    "a header for some columns": "# columns: x y z\n" + TEXT,
    "NaN row": TEXT + "nan nan nan\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("form", TEXT_FORMS)
def test_text_forms_give_the_same_points(tmp_path, form, encoding):
    (tmp_path / "cloud.xyz").write_bytes(TEXT_FORMS[form].lstrip("\ufeff" * (encoding == "utf-16")).encode(encoding))
    np.testing.assert_array_equal(datasets.read_points(tmp_path / "cloud.xyz"), POINTS)


REFUSED_TEXT = {
    "no line with three numbers": "1 2\n3 4\n",
    "line 1 must have three numbers": "1 2\n" + TEXT,
    "line 4 must have 3 columns, as line 1 has, got '1 2'": TEXT + "1 2",
    "line 2 must have a number in column 2": TEXT.replace("4.5", "tall"),
    "line 4 must keep to one decimal mark": TEXT + "1,234 0 0\n",
    "line 3 must be a point": "id,x,y,z\n1,2,3,4\nTotal,2,3,4\n",
    "line 1 promises 4 points, and 3 follow": "4\n" + TEXT,
    "line 1 must name all 4 columns": "z y x\n1 2 3 4\n",
    "a line for each point, got 3 of 40 columns": ("1 " * 40 + "\n") * 3,
    "could be x or a row number": "".join(f"{row} 0.5 2 3\n" for row in range(1, 20)),
}


@pytest.mark.parametrize("cause", REFUSED_TEXT)
def test_bad_text_is_refused_with_its_line(tmp_path, cause):
    with pytest.raises(ValueError, match=cause):
        read_content(tmp_path, REFUSED_TEXT[cause].encode())


def sweep(layout, rows=960):
    """960 rows of any width divide into rows of 3, 4, 5 and 6 alike."""
    random = np.random.RandomState(0)
    attributes = {
        "bare": np.empty((rows, 0)),
        "KITTI": random.rand(rows, 1),
        "nuScenes": np.column_stack([random.randint(256, size=rows), np.arange(rows) % 32]),
        "coloured": random.rand(rows, 3),
        "normals": random.randn(rows, 3),
    }[layout]
    return np.column_stack([random.randn(rows, 3) * [20, 20, 1], attributes]).astype("<f4")


@pytest.mark.parametrize("shift", [0, 100.5])
@pytest.mark.parametrize("rows", [960, 1001, 1002])
@pytest.mark.parametrize("layout", ["KITTI", "nuScenes", "coloured"])
def test_a_raw_scan_shows_its_columns(tmp_path, layout, rows, shift):
    scan = sweep(layout, rows)
    scan[:, :3] += shift
    scan[0, :3] = np.nan
    scan.tofile(tmp_path / "scan.bin")
    np.testing.assert_array_equal(datasets.read_points(tmp_path / "scan.bin"), scan[1:, :3])


@pytest.mark.parametrize("layout", ["bare", "normals"])
def test_a_raw_scan_that_does_not_show_its_columns_needs_their_number(tmp_path, layout):
    scan = sweep(layout)
    scan.tofile(tmp_path / "scan.bin")
    with pytest.raises(ValueError, match=r"ambiguous: .* fit 3 or 4 or 5 or 6; give their number with --columns"):
        datasets.read_points(tmp_path / "scan.bin")
    np.testing.assert_array_equal(datasets.read_points(tmp_path / "scan.bin", scan.shape[1]), scan[:, :3])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (sweep("KITTI", 1004).tobytes()[:-4], "not whole rows of 4"),
        (sweep("nuScenes").tobytes()[:-1], "not whole rows of 5"),
        *((sweep("KITTI").astype(kind).tobytes(), "little-endian float32") for kind in ("<f8", ">f4", "<i4")),
    ],
    ids=["cut at a value", "cut inside one", "float64", "big-endian", "int32"],
)
def test_a_damaged_raw_scan_is_refused(tmp_path, content, cause):
    (tmp_path / "scan.bin").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        datasets.read_points(tmp_path / "scan.bin")


@pytest.mark.parametrize(
    "array",
    [
        POINTS.astype(np.float16),
        POINTS[None],
        np.hstack([POINTS, np.full((3, 2), np.nan)]),
        np.vstack([[np.inf, 0, 0], POINTS, [0, np.nan, 0]]),
        np.array([(1, *point) for point in POINTS], [(name, "f4") for name in "ixyz"]),
    ],
)
def test_npy_forms_give_the_same_points(tmp_path, array):
    np.save(tmp_path / "cloud.npy", array)
    np.testing.assert_array_equal(datasets.read_points(tmp_path / "cloud.npy"), POINTS)


@pytest.mark.parametrize(
    "arrays",
    [{"scan": POINTS, "labels": [1, 2, 3]}, {"colours": POINTS * 0, "XYZ": POINTS}, dict(zip("xyz", POINTS.T))],
)
def test_npz_forms_give_the_same_points(tmp_path, arrays):
    np.savez_compressed(tmp_path / "cloud.npz", **arrays)
    np.testing.assert_array_equal(datasets.read_points(str(tmp_path / "cloud.npz")), POINTS)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"a": POINTS, "b": POINTS}, "not clear which"),
        ({"a": POINTS[:, :2]}, r"got \[3, 2\]"),
        ({"a": np.zeros((3, 100))}, r"a row for each point, got \[3, 100\]"),
        ({"a": np.zeros((6, 100))}, r"a row for each point, got \[6, 100\]"),
        ({"a": POINTS * np.nan}, "no finite point"),
        ({"a": POINTS.astype(str)}, "real numbers"),
        ({"a": POINTS.astype(object)}, "allow_pickle"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "cloud.npz", **arrays)
    with pytest.raises(ValueError, match=cause):
        datasets.read_points(tmp_path / "cloud.npz")


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("grey.png", GREY),
        ("rgb.bmp", np.dstack([GREY] * 3)),
        ("deep.png", GREY.astype(np.uint16) * 257),
        ("deep.tiff", GREY.astype(np.uint16) * 257),
        ("float.tiff", GREY.astype(np.float32) / 255),
        ("black_over_white.png", np.dstack([GREY * 0] * 3 + [255 - GREY])),
    ],
)
def test_image_forms_give_the_same_pixels(tmp_path, pillow, name, pixels):
    pillow.fromarray(pixels).save(tmp_path / name)
    image = datasets.read_image(tmp_path / name)
    assert image.dtype == np.float32
    np.testing.assert_allclose(image, np.dstack([GREY / 255] * 3), atol=1e-6)


def test_a_palette_keeps_its_colours_and_its_transparency(tmp_path, pillow):
    image = pillow.frombytes("P", (2, 1), bytes([0, 1]))
    image.putpalette([255, 0, 0, 0, 0, 255])
    image.save(tmp_path / "palette.png", transparency=1)
    assert datasets.read_image(tmp_path / "palette.png").tolist() == [[[1, 0, 0], [1, 1, 1]]]


def test_a_turned_tiff_keeps_its_pixels(tmp_path, pillow):
    pillow.fromarray(GREY).save(tmp_path / "scan.tiff", tiffinfo={0x0112: 6})
    np.testing.assert_allclose(datasets.read_image(tmp_path / "scan.tiff")[..., 0], np.rot90(GREY, -1) / 255, atol=1e-6)


def test_a_phone_photo_is_turned_upright(tmp_path, pillow):
    exif = pillow.Exif()
    exif[0x0112] = 6
    pillow.fromarray(GREY).save(tmp_path / "phone.jpg", exif=exif)
    assert datasets.read_image(tmp_path / "phone.jpg").shape == (3, 2, 3)


def test_bad_images_are_refused_with_file_and_cause(tmp_path, pillow):
    path = tmp_path / "photo.png"
    with pytest.raises(ValueError, match=r"photo\.png: No such file"):
        datasets.read_image(path)
    path.write_text("words")
    with pytest.raises(ValueError, match=r"photo\.png: it is not an image"):
        datasets.read_image(path)
    pillow.fromarray(np.random.RandomState(0).randint(0, 255, (64, 64), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"photo\.png: .*truncated"):
        datasets.read_image(path)


def test_voxelize_rounds_down_and_keeps_duplicates():
    voxels = datasets.voxelize(np.array([[0.1, -0.1, 1.0], [0.4, -0.5, 1.4]]), 0.5)
    assert voxels.dtype == np.int32
    assert voxels.tolist() == [[0, 0, -1, 2]] * 2


@pytest.mark.parametrize(
    ("points", "size", "cause"),
    [(POINTS, 0, "size"), (POINTS, 1e-12, "within"), (POINTS * np.nan, 1, "finite"), (POINTS[0], 1, "shape")],
)
def test_voxelize_refuses_what_has_no_voxel(points, size, cause):
    with pytest.raises(ValueError, match=cause):
        datasets.voxelize(points, size)
