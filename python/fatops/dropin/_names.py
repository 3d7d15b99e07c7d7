"""The module names that the import hook answers to, and the extensions that it answers in place of a build.

Every Python start reads this file while the drop-ins are on, so it imports nothing.
"""

from __future__ import annotations

REPLACE = "replace"
"""The stand-in is the module. Names outside its `__all__` come from the original, if that is one file and loads."""

EXTEND = "extend"
"""Likewise, for an extension with other operators. Without the original they exist, and raise when called."""

AMEND = "amend"
"""The original must exist and is imported as usual. Then the stand-in's `__all__` is assigned to it."""

FALLBACK = "fallback"
"""The stand-in is the module only if there is no original, or if one that has the `marker_text` fails to import."""


class Entry:
    """One foreign name. Of several entries for a name, the first that fits the original is taken.

    A Python module is replaced only if `originals.json` lists it under `stand_in`, or if it defines nothing.

    Args:
        stand_in: A module or package in `stand_ins/`. It runs under the foreign name, so a flag that a user's script
            sets on it is its own global. A package's submodules are served with it.
        users: The projects that import the name.
        vendored: Also answers below any package, as `third_party.<name>`.
        marker_files: For a name that others use too: answers only if the original is a folder with these files.
            `../name` is a file beside the original.
        near: For such a name whose original may not be built: answers only if this file is beside the original or its
            importer, or, without an original, in a folder that the import searches.
        marker_text: Identifies an original that has too many versions to list, by something that they all contain.
        relies_on: Python files that the original calls, written like `marker_files`. They must be listed too.
        part_of: Answers only where this top-level package is replaced.
        placeholder: The stand-in only lets a program import. One that has a fallback is left to take that instead.
    """

    def __init__(
        self,
        name: str,
        stand_in: str,
        users: str,
        how: str = REPLACE,
        vendored: bool = False,
        marker_files: tuple[str, ...] = (),
        marker_text: str = "",
        relies_on: tuple[str, ...] = (),
        part_of: str = "",
        placeholder: bool = False,
        near: str = "",
    ) -> None:
        self.name = name
        self.stand_in = stand_in
        self.users = users
        self.how = how
        self.vendored = vendored
        self.marker_files = marker_files
        self.marker_text = marker_text
        self.relies_on = relies_on
        self.part_of = part_of
        self.placeholder = placeholder
        self.near = near

    def matches(self, name: str) -> bool:
        return name == self.name or (self.vendored and name.endswith("." + self.name))


_STYLEGAN = "StyleGAN3, StyleGAN2-ADA, MAT, EG3D"
_ROSINALITY = "rosinality's StyleGAN2"
_BASICSR = "BasicSR"
_SPCONV = "OpenPCDet, Pointcept, MMDetection3D"
_OP_FILES = ("fused_act.py", "upfirdn2d.py")
_DCNV4_FILES = (
    "functions/dcnv4_func.py",
    "functions/flash_deform_attn_func.py",
    "modules/dcnv4.py",
    "modules/flash_deform_attn.py",
)

ENTRIES = [
    Entry("MultiScaleDeformableAttention", "deform_attn_extension", "Deformable-DETR, DINO, Mask2Former, TrackFormer"),
    Entry("groundingdino._C", "deform_attn_extension", "GroundingDINO, Grounded-SAM-2", vendored=True),
    Entry("detrex._C", "detrex_extension", "detrex", EXTEND, vendored=True),
    Entry("mmcv._ext", "mmcv_extension", "mmcv, MMDetection, MMDetection3D, Co-DETR, BEVFormer", EXTEND),
    Entry("mmcv.ops.multi_scale_deform_attn", "mmcv_function", "mmcv, MMDetection", AMEND),
    Entry("mmcv.ops.diff_iou_rotated", "mmcv_polygons", "MMDetection3D", AMEND),
    Entry("detectron2._C", "detectron2_extension", "detectron2, Mask2Former", EXTEND),
    Entry("detectron2.evaluation.fast_eval_api", "detectron2_evaluation", "Mask2Former", AMEND),
    Entry("basicsr.ops.dcn.deform_conv_ext", "deform_conv_extension", _BASICSR, vendored=True),
    Entry("_ext", "dcnv2_extension", "DCNv2", near="dcn_v2.py"),
    Entry("DCNv2.dcn_v2", "centernet_layers", "CenterNet", vendored=True, relies_on=("../dcn_v2_func.py",)),
    Entry("DCNv2.dcn_v2_func", "centernet_functions", "forks of CenterNet", vendored=True),
    Entry("external.nms", "no_operators", "CenterNet", FALLBACK, placeholder=True, near="nms.pyx"),
    Entry("DCNv3", "dcnv3_extension", "InternImage"),
    Entry("DCNv4", "dcnv4", "DCNv4", relies_on=_DCNV4_FILES),
    Entry("DCNv4.ext", "dcnv4/ext", "forks of DCNv4"),
    Entry("torch_utils.ops.bias_act", "stylegan_bias_act", _STYLEGAN, vendored=True),
    Entry("torch_utils.ops.upfirdn2d", "stylegan_upfirdn2d", _STYLEGAN, vendored=True),
    Entry(
        "torch_utils.ops.filtered_lrelu",
        "stylegan_filtered_lrelu",
        "StyleGAN3, EG3D",
        vendored=True,
        relies_on=("../bias_act.py", "../upfirdn2d.py"),
    ),
    Entry("torch_utils.ops.conv2d_gradfix", "rosinality_op/conv2d_gradfix", _STYLEGAN, vendored=True),
    Entry("torch_utils.ops.grid_sample_gradfix", "stylegan_grid_sample", _STYLEGAN, vendored=True),
    Entry("op", "rosinality_op", _ROSINALITY, vendored=True, marker_files=_OP_FILES, relies_on=_OP_FILES),
    *(
        Entry(f"op.{leaf}", stand_in, _ROSINALITY, vendored=True, marker_files=("../fused_act.py", "../upfirdn2d.py"))
        for leaf, stand_in in (
            ("conv2d_gradfix", "rosinality_op/conv2d_gradfix"),
            ("fused_act", "rosinality_op/fused_act"),
            ("upfirdn2d", "rosinality_op/upfirdn2d"),
            # Its earlier versions, which pSp and e4e copied, have the arguments that BasicSR kept.
            ("fused_act", "basicsr_fused_act/fused_act"),
            ("upfirdn2d", "basicsr_upfirdn2d/upfirdn2d"),
        )
    ),
    Entry("basicsr.ops.fused_act", "basicsr_fused_act", _BASICSR, vendored=True, relies_on=("fused_act.py",)),
    Entry("basicsr.ops.fused_act.fused_act", "basicsr_fused_act/fused_act", _BASICSR, vendored=True),
    Entry("basicsr.ops.upfirdn2d", "basicsr_upfirdn2d", _BASICSR, vendored=True, relies_on=("upfirdn2d.py",)),
    Entry("basicsr.ops.upfirdn2d.upfirdn2d", "basicsr_upfirdn2d/upfirdn2d", _BASICSR, vendored=True),
    Entry("fused_act_ext", "fused_act_extension", "forks of BasicSR", vendored=True),
    Entry("upfirdn2d_ext", "upfirdn2d_extension", "forks of BasicSR", vendored=True),
    Entry("mmcv.ops.bias_act", "mmcv_stylegan", "mmcv", AMEND),
    Entry("mmcv.ops.filtered_lrelu", "mmcv_stylegan", "mmcv", AMEND),
    Entry("mmcv.ops.fused_bias_leakyrelu", "mmcv_stylegan", "mmcv", AMEND),
    # Its arguments were rosinality's until the release that added filtered_lrelu, 2.0.0.
    Entry("mmcv.ops.upfirdn2d", "mmcv_stylegan", "mmcv", AMEND, marker_files=("../filtered_lrelu.py",)),
    Entry("mmcv.ops.upfirdn2d", "rosinality_op/upfirdn2d", "mmcv", AMEND),
    Entry(
        "MinkowskiEngine",
        "minkowski_engine",
        "Mask3D, FCGF, MinkLoc3D, MMDetection3D",
        marker_text="MinkowskiEngineBackend._C",  # Version 0.4, which has another API, has no `_C`.
    ),
    Entry("MinkowskiEngineBackend", "minkowski_backend", "MinkowskiEngine's pickles", part_of="MinkowskiEngine"),
    *(
        Entry(f"Minkowski{part}", "minkowski_part", "MinkowskiEngine's pickles", part_of="MinkowskiEngine")
        for parts in (
            "Broadcast ChannelwiseConvolution Common Convolution CoordinateManager Functional Interpolation Ops",
            "KernelGenerator Network Nonlinearity Normalization Pooling Pruning SparseTensor Tensor TensorField Union",
        )
        for part in parts.split()
    ),
    Entry("spconv", "spconv", _SPCONV, marker_text="from .core import ConvAlgo"),
    Entry("spconv", "spconv", _SPCONV, marker_text="from spconv.conv import"),  # Version 1.
    Entry("cumm", "cumm", "spconv's voxeliser", marker_text="from cumm import core_cc", part_of="spconv"),
    # Version 2 has another API, and is not listed.
    Entry("torchsparse", "torchsparse", "NeuralRecon's SPVCNN", relies_on=("version.py",)),
    *(
        Entry(f"pcdet.ops.{name}", stand_in, "OpenPCDet", EXTEND)
        for name, stand_in in (
            ("iou3d_nms.iou3d_nms_cuda", "pcdet_iou3d_nms"),
            ("roiaware_pool3d.roiaware_pool3d_cuda", "pcdet_roiaware_pool3d"),
            ("pointnet2.pointnet2_stack.pointnet2_stack_cuda", "pcdet_pointnet2_stack"),
            ("pointnet2.pointnet2_batch.pointnet2_batch_cuda", "no_operators"),
            ("roipoint_pool3d.roipoint_pool3d_cuda", "no_operators"),
            ("bev_pool.bev_pool_ext", "no_operators"),
            ("ingroup_inds.ingroup_inds_cuda", "no_operators"),
        )
    ),
    # Before version 1, which takes them from mmcv.
    *(
        Entry(f"mmdet3d.ops.{name}", "no_operators", "BEVFormer", EXTEND)
        for names in (
            "ball_query.ball_query_ext furthest_point_sample.furthest_point_sample_ext gather_points.gather_points_ext",
            "group_points.group_points_ext interpolate.interpolate_ext iou3d.iou3d_cuda knn.knn_ext voxel.voxel_layer",
            "paconv.assign_score_withk_ext roiaware_pool3d.roiaware_pool3d_ext spconv.sparse_conv_ext",
        )
        for name in names.split()
    ),
    Entry("pcdet.version", "pcdet_version", "OpenPCDet", FALLBACK),
    Entry("pointnet2", "pointnet2_package", "Mask3D", FALLBACK),
    Entry("pointnet2._ext", "pointnet2_extension", "Mask3D", EXTEND),
    Entry("torch_scatter", "torch_scatter", "Mask3D, Pointcept", FALLBACK, marker_text="load_library"),
    Entry("torch_cluster", "no_operators", "Pointcept", FALLBACK, marker_text="load_library", placeholder=True),
    Entry("pointops", "no_operators", "Pointcept", FALLBACK, placeholder=True),
    Entry("depthflowprojection_cuda", "depth_flow_projection_extension", "DAIN"),
    Entry("flowprojection_cuda", "flow_projection_extension", "DAIN"),
    Entry("filterinterpolation_cuda", "filter_interpolation_extension", "DAIN"),
    Entry("correlation_cuda", "correlation_extension", "DAIN, FlowNet2"),
    Entry("resample2d_cuda", "resample2d_extension", "FlowNet2"),
    Entry("channelnorm_cuda", "channel_norm_extension", "FlowNet2"),
    Entry("PWCNet.correlation_package_pytorch1_0.correlation", "correlation_module", "DAIN", vendored=True),
]

BUILDS = [
    Entry("fused", "fused_act_extension", "forks of op: GPEN, StyleGAN-Human", marker_text="fused_bias_act"),
    Entry("upfirdn2d", "upfirdn2d_extension", "forks of op", marker_text="upfirdn2d"),
    Entry("bias_act_plugin", "bias_act_plugin", "forks of torch_utils.ops", marker_text="bias_act"),
    Entry("upfirdn2d_plugin", "upfirdn2d_plugin", "forks of torch_utils.ops", marker_text="upfirdn2d"),
    Entry("filtered_lrelu_plugin", "filtered_lrelu_plugin", "forks of torch_utils.ops", marker_text="filtered_lrelu"),
    Entry(
        "MultiScaleDeformableAttention",
        "deform_attn_extension",
        "Salience-DETR, transformers 4",
        marker_text="ms_deform_attn_forward",
    ),
    Entry("deform_conv", "deform_conv_extension", _BASICSR, marker_text="deform_conv_backward_parameters"),
]
"""The names given to `torch.utils.cpp_extension.load`. Here `marker_text` is a function that the extension exports."""
