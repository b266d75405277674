"""The wheels run on the drivers of CUDA 12.0, so nothing that src/ calls may be newer."""

import pathlib
import re

SOURCE = "\n".join(
    path.read_text() for path in (pathlib.Path(__file__).parents[2] / "src").rglob("*.*")
)

# The release of CUDA that introduced each function and constant, by its headers.
INTRODUCED = {
    (10, 0): """
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES CU_FUNC_ATTRIBUTE_NUM_REGS
        CU_FUNC_ATTRIBUTE_PTX_VERSION CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        cuFuncGetAttribute cuFuncSetAttribute cuModuleGetFunction cuModuleLoadData
        cuOccupancyMaxActiveBlocksPerMultiprocessor
        cudaDevAttrClockRate cudaDevAttrComputeCapabilityMajor cudaDevAttrComputeCapabilityMinor
        cudaDevAttrGlobalMemoryBusWidth cudaDevAttrMemoryClockRate
        cudaDevAttrSingleToDoublePrecisionPerfRatio
        cudaDevAttrCooperativeLaunch cudaDevAttrIntegrated cudaDevAttrL2CacheSize
        cudaDevAttrMaxSharedMemoryPerBlockOptin cudaDevAttrMultiProcessorCount cudaDeviceAttr
        cudaDeviceGetAttribute cudaDriverGetVersion cudaErrorInvalidConfiguration cudaGetDevice
        cudaGetDeviceCount cudaGetErrorString cudaGetLastError cudaMemcpyAsync
        cudaMemcpyDeviceToDevice cudaSetDevice cudaSuccess cudaError_t cudaStream_t
    """,  # Or earlier.
    (11, 0): "cudaGetFuncBySymbol",
    (11, 8): """
        CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION CU_LAUNCH_ATTRIBUTE_COOPERATIVE cuLaunchKernelEx
        cuOccupancyMaxActiveClusters cudaDevAttrClusterLaunch
    """,
    (12, 3): "cudaDevAttrMpsEnabled",
}


def test_every_name_of_cudas_has_been_looked_up():
    used = set(re.findall(r"\b(?:cuda[A-Z]|cu[A-Z]|CU_)\w+", SOURCE))
    assert used == {name for names in INTRODUCED.values() for name in names.split()}


def test_a_newer_name_is_only_used_with_a_driver_that_has_it():
    for (major, minor), names in INTRODUCED.items():
        for name in names.split() if (major, minor) > (12, 0) else []:
            guard = f"driver_version() >= {1000 * major + 10 * minor} && "
            assert all(guard in line for line in SOURCE.splitlines() if name in line)
