"""How the benchmark measures, in the words that its report and the documentation both use."""

SUMMARY = [
    "Each operator and each whole model is timed beside the **original**, the extension that fatops replaces, and "
    "beside its **peers**: other implementations, and the same computation written with PyTorch's own functions. The "
    "times in one row come from one run on one machine, and every result is checked before it is timed. A dash means "
    "that the implementation was not installed or does not cover the case.",
    "A whole model's time is **wall time**: what a program waits for one inference, or for one forward and backward "
    "pass, including Python and kernel launches. The weights are random, and sparse networks build their coordinate "
    "maps in every call. The implementations take turns, because a host's speed drifts. **GPU idle** is the part of "
    "the wall time in which PyTorch's profiler saw no kernel running. Where it is high the model is CPU-bound, and its "
    "time depends on the host more than on the GPU.",
    "An operator's time on a GPU is **GPU time** from CUDA events, without the cost of launching. The backward pass is "
    "timed alone. It computes the gradient of every input unless the case's name says otherwise. The **roofline** is "
    "the time that the pass would take if it ran at the speed of a memory copy or of a matrix product on that device, "
    "whichever is slower. On a CPU, an operator's time is wall time.",
]

OPERATOR_COLUMNS = [
    ("fatops", "The median time per call: GPU time on a GPU, and wall time on a CPU."),
    ("spread", "The longest batch of calls minus the shortest, divided by the median. There are 3 to 7 batches."),
    ("wall", "The time per call of eager calls through autograd, back to back, including the host's overhead."),
    (
        "roofline",
        "The longer of two times: that of moving the bytes that the pass must read and write, at the speed of a copy, "
        "and that of its arithmetic, at the speed of a matrix product.",
    ),
    (
        "% roofline",
        "The roofline divided by the time of fatops. It can exceed 100% where the data fits in a cache; in the "
        "backward pass of `bias_act`, whose roofline counts three arrays; and in fp32 sparse convolution, which uses "
        "tensor cores although the fp32 matrix product does not.",
    ),
    (
        "extra MB",
        "The most GPU memory that a call holds beyond its inputs and outputs, including what it saves for the "
        "backward pass.",
    ),
    ("cache", "Cold if successive calls read different copies of the inputs, which together exceed the L2 cache."),
    (
        "PyTorch, speed-up",
        "The time of the reference implementation, which uses only PyTorch's own functions, and that time divided by "
        "the time of fatops. The references are in `fatops.reference`, except that sparse convolution's has a "
        "hand-written backward pass, which is faster than autograd's.",
    ),
    ("original, and others", "The times of the original and of the other peers, where they were installed."),
]

OPERATOR_DETAILS = [
    "On a GPU, fatops is timed by replaying a CUDA graph of many calls. An implementation that cannot safely be "
    "captured is queued while the GPU is kept busy, which also hides the host but adds about a microsecond for each "
    "kernel. One that synchronises with the GPU, as building a sparse map does, is given the time in which the "
    "profiler sees a kernel running. A GPU lowers its clock under load, so it rests before each batch, and a "
    "measurement with a spread above 3% is repeated up to twice; the steadiest is kept.",
    "Inputs require gradients, so the forward pass is that of training. Each result is compared with the reference "
    "implementation in fp32.",
    "In deformable attention only the values have the case's dtype. Locations and weights stay in fp32, as under "
    "autocast, and the extensions get the values widened to fp32. Local cases sample around each query's own pixel "
    "with a standard deviation of 2 pixels, and the other cases sample uniformly.",
    "The StyleGAN operators run at batch 4, and 128x256 means 128 channels at a resolution of 256. The cases of "
    "`filtered_lrelu` are the layers of StyleGAN3-T and -R.",
    "Sparse convolution has its map built beforehand. The case c64 is a 3x3x3 submanifold layer from 64 to 64 "
    "channels; the stem is 5x5x5, the head is 1x1x1, and strided and transposed layers are 2x2x2 with stride 2. TF32 "
    "is allowed only in the tf32 cases. The original is MinkowskiEngine in fp32 and spconv in fp16.",
]

NETWORK_IMPLEMENTATIONS = [
    ("original", "The model on the extension that fatops replaces."),
    ("pytorch", "transformers' model as it ships, with deformable attention written in PyTorch."),
    (
        "fatops",
        "The unedited model on the drop-ins. transformers' models import no extension, so they get "
        "`fatops.dropin.patch`.",
    ),
    ("fatops_patched", "A StyleGAN generator after `fatops.dropin.patch`."),
    ("fatops_recorded", "A sparse network after `fatops.sparse.record`."),
    ("fatops_graph", "The patched or recorded model, replayed from a CUDA graph."),
]

NETWORK_DETAILS = [
    "A wall time is the median of seven batches of one to four calls (three on a CPU). Its spread is the "
    "longest minus the shortest, divided by the median. GPU time is the time in which the profiler saw a "
    "kernel running during one call, after all the wall times had been taken, since the profiler slows later "
    "launches. Peak MB is the most memory that a call allocates beyond the weights, the "
    "input and the output. Each implementation's output is compared with that of the first one listed.",
    "The StyleGAN generators draw 1024 x 1024 images with `cudnn.benchmark` on. The detectors are transformers' "
    "Deformable DETR at 800 x 1333, Mask2Former at 1024 x 1024 and RT-DETRv2 at 640 x 640, all on ResNet-50. In fp16, "
    "the sparse networks have fp16 weights for inference and use autocast for training. Each copy of a cloud in a "
    "batch is turned by its own angle. MinkUNet34C uses MinkowskiEngine's `BasicBlock`, or with `own_blocks` a "
    "residual block that calls each layer separately, as many projects do.",
]
