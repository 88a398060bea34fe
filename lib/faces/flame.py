"""FLAME as a rig: reading its pickle without running it, and posing it as VHAP does."""

import pickle
from typing import Any, ClassVar

import numpy as np
from scipy.sparse import csc_matrix
from scipy.spatial.transform import Rotation

from ..errors import BadFile
from .rig import SKIN, Rig

IDENTITY_SHAPES = 300
EXPRESSION_SHAPES = 100
PARENTS = (-1, 0, 1, 1, 1)  # root, neck, jaw and the two eyes
JAW = 2
MAX_OFFSET = 0.1
MAX_SCALE = 0.01


class _Record:
    """Stands in for each class in the pickle, and only notes what it is given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    KNOWN: ClassVar[dict[str, Any]] = {
        "_codecs.encode": lambda text, _: text.encode("latin1"),
        "copy_reg._reconstructor": lambda *_: _Record(),
        "copyreg._reconstructor": lambda *_: _Record(),
    }
    RECORDED = ("numpy", "chumpy", "scipy")

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in self.RECORDED or name in ("set", "object", "bytes"):
            return _Record
        if f"{module}.{name}" not in self.KNOWN:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return self.KNOWN[f"{module}.{name}"]


def _array(record: _Record) -> np.ndarray:
    state = record.state
    if isinstance(state, dict) and "x" in state:  # chumpy
        return _array(state["x"])
    if isinstance(state, dict):  # SciPy's compressed columns
        parts = tuple(_array(state[name]) for name in ("data", "indices", "indptr"))
        matrix = csc_matrix(parts, state.get("_shape") or state["shape"])
        matrix.check_format()
        return matrix.toarray()
    _, shape, dtype, fortran, data = state
    data = data.encode("latin1") if isinstance(data, str) else data
    values = np.frombuffer(data, np.dtype(dtype.arguments[0]).newbyteorder(dtype.state[1]))
    return values.reshape(shape, order="F" if fortran else "C").copy()


def read_flame(path: str, for_pixels: bool = False) -> Rig:
    """Its points are the vertices and then the edges' midpoints: the mesh subdivided once."""
    names = "v_template", "f", "shapedirs", "posedirs", "J_regressor", "weights", "kintree_table"
    try:
        with open(path, "rb") as file:
            content = _Unpickler(file, encoding="latin1").load()
        template, faces, shapes, correctives, regressor, skin, tree = (
            _array(content[n]) for n in names
        )
    except (
        pickle.UnpicklingError,
        EOFError,
        LookupError,
        AttributeError,
        TypeError,
        ValueError,
    ) as error:
        raise BadFile(path, f"is not a FLAME model ({error!r})") from None
    if shapes.shape[2] != IDENTITY_SHAPES + EXPRESSION_SHAPES or tuple(tree[0, 1:]) != PARENTS[1:]:
        raise BadFile(path, "does not have FLAME's 400 shapes and 5 joints")

    edges = np.unique(np.sort(faces[:, [0, 1, 1, 2, 2, 0]].reshape(-1, 2), 1), axis=0).astype(int)
    ends = np.concatenate([np.arange(len(template))[:, None].repeat(2, 1), edges])
    surface = {"triangles": faces.astype(int), "vertex_skin": skin}
    surface |= {"lining": np.arange(len(ends)), "tissue": np.full(len(ends), SKIN)}
    return Rig(
        **(surface if for_pixels else {}),
        template=template,
        identity_basis=shapes[..., :IDENTITY_SHAPES],
        expression_basis=np.concatenate([shapes[..., IDENTITY_SHAPES:], correctives], 2),
        joint_regressor=regressor,
        corners=ends[:, [0, 1, 1]],
        mix=np.tile([0.5, 0.5, 0], (len(ends), 1)),
        offset=np.zeros((len(ends), 3)),
        skin=skin[ends].mean(1),
        max_offset=np.full(len(ends), MAX_OFFSET),
        max_scale=np.full(len(ends), MAX_SCALE),
    )


def pose_flame(
    rig: Rig, neutral: np.ndarray, expression: np.ndarray, angles: np.ndarray, shift: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """From axis-angle `angles` [5, 3]: the rig's coefficients, and transforms [5, 4, 4]."""
    rotations = Rotation.from_rotvec(angles).as_matrix()
    shaped = neutral + rig.expression_basis.numpy()[..., :EXPRESSION_SHAPES] @ expression
    transforms: list[np.ndarray] = []
    for rotation, joint, parent in zip(
        rotations, rig.joint_regressor.numpy() @ shaped, PARENTS, strict=True
    ):
        local = np.eye(4)
        local[:3, :3] = rotation
        local[:3, 3] = joint - rotation @ joint + (shift if parent < 0 else 0)
        transforms.append(local if parent < 0 else transforms[parent] @ local)
    return np.concatenate([expression, (rotations[1:] - np.eye(3)).flatten()]), np.stack(transforms)


def face_and_mouth(rig: Rig) -> tuple[np.ndarray, np.ndarray]:
    """Vertex numbers: those near the nose's tip, and those near the top of the lower lip."""
    template = rig.template.numpy()  # y is up, and z forwards
    jaw = template[rig.skin[: len(template), JAW].numpy() > 0.5]
    nose = template[template[:, 2].argmax()]
    lip = jaw[(jaw[:, 1] + jaw[:, 2]).argmax()]
    face, mouth = (np.linalg.norm(template - centre, axis=1) for centre in (nose, lip))
    return np.flatnonzero(face < 0.1), np.flatnonzero(mouth < 0.028)
