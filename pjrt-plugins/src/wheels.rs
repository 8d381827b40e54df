//! The pinned wheels, and the files taken from each.

/// One pinned Python wheel, which holds a plugin or something that it needs.
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wheel {
    /// The Python package.
    pub package: &'static str,
    /// Its version.
    pub version: &'static str,
    /// Its licence, as an SPDX expression.
    pub licence: &'static str,
    /// The size of the download in bytes.
    pub size: u64,
    /// Whether a compile-only install leaves it out.
    pub only_for_running: bool,
    pub(crate) sha256: &'static str,
    /// The paths taken from it. In a plugin's own wheel, the first is the plugin.
    pub(crate) files: &'static [&'static str],
}

pub(crate) const CPU: Wheel = Wheel {
    package: "xla-cpu-pjrt",
    version: "0.0.1",
    licence: "Apache-2.0",
    size: 63_461_052,
    only_for_running: false,
    sha256: "55837b6b7b47daa717f2d9a5a03563ea0ceaa338d06a81a1e2d3f060d960decc",
    files: &["xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"],
};

pub(crate) const CPU_AARCH64: Wheel = Wheel {
    size: 49_514_947,
    sha256: "8f613be6e891858f40d64f9799319502fff42689661944fc18a6ffd8210b30c9",
    ..CPU
};

pub(crate) const ROCM: Wheel = Wheel {
    package: "jax-rocm7-pjrt",
    version: "0.12.0",
    licence: "Apache-2.0",
    size: 133_415_872,
    only_for_running: false,
    sha256: "4551d0714523355f2946ca1958c3f584e95661e467a641d36b726f718a1c7934",
    files: &["jax_plugins/xla_rocm7/xla_rocm_plugin.so"],
};

pub(crate) const TPU: Wheel = Wheel {
    package: "libtpu",
    version: "0.0.55",
    licence: "LicenseRef-Google-Cloud-Platform-Terms-of-Service",
    size: 146_158_654,
    only_for_running: false,
    sha256: "42f11fcd905b03e50d555eb1abfe769a1483695a30cd80e52f7c6c86b8902abc",
    files: &["libtpu/libtpu.so", "libtpu/LICENSE", "libtpu/THIRD_PARTY_NOTICES.txt"],
};

const NVIDIA: &str = "LicenseRef-NVIDIA-Proprietary";

/// The toolkit's parts are those that NVIDIA's package `cuda-toolkit` 13.4.3 lists together.
/// JAX also asks for cuSOLVER, cuSPARSE and NVSHMEM, which only its own kernels call.
pub(crate) const CUDA: &[Wheel] = &[
    Wheel {
        package: "jax-cuda13-pjrt",
        version: "0.12.1",
        licence: "Apache-2.0",
        size: 128_696_589,
        only_for_running: false,
        sha256: "d98d4a601453f21d3b385daea4a54b0b5b4ee61007c95b2029f7db0b2a7fbe87",
        files: &["jax_plugins/xla_cuda13/xla_cuda_plugin.so"],
    },
    Wheel {
        package: "nvidia-cuda-nvcc",
        version: "13.4.92",
        licence: NVIDIA,
        size: 47_672_022,
        only_for_running: false,
        sha256: "a1f3bfb27299e060b444d5df1f4bcd762501326cf0fd3141ed61756816ab9a0e",
        files: &[
            "nvidia/cu13/bin/ptxas",
            "nvidia_cuda_nvcc-13.4.92.dist-info/licenses/License.txt",
        ],
    },
    Wheel {
        package: "nvidia-nvvm",
        version: "13.4.92",
        licence: NVIDIA,
        size: 72_604_627,
        only_for_running: false,
        sha256: "e4c81cb321dd9743bcf871c5e7e8fecd7f05dea607944426e102bdda8d49e137",
        files: &[
            "nvidia/cu13/nvvm/libdevice/libdevice.10.bc",
            "nvidia_nvvm-13.4.92.dist-info/licenses/License.txt",
        ],
    },
    Wheel {
        package: "nvidia-cuda-runtime",
        version: "13.4.92",
        licence: NVIDIA,
        size: 2_494_438,
        only_for_running: true,
        sha256: "9641f797da20ce1dd8e779b6e96d08cf9ba564cec8e8225458811ee26423f3a5",
        files: &[
            "nvidia/cu13/lib/libcudart.so.13",
            "nvidia_cuda_runtime-13.4.92.dist-info/licenses/License.txt",
        ],
    },
    Wheel {
        package: "nvidia-cublas",
        version: "13.8.0.4",
        licence: NVIDIA,
        size: 439_317_144,
        only_for_running: true,
        sha256: "9f17797dfcc048694461f4e47de17d2e3c25adf172ef723d2db0a07cd8744b89",
        files: &[
            "nvidia/cu13/lib/libcublas.so.13",
            "nvidia/cu13/lib/libcublasLt.so.13",
            "nvidia_cublas-13.8.0.4.dist-info/licenses/License.txt",
        ],
    },
    Wheel {
        package: "nvidia-cudnn-cu13",
        version: "9.29.0.40",
        licence: NVIDIA,
        size: 498_414_755,
        only_for_running: true,
        sha256: "281e8733cf5fa4b43c062d39b4286a053567ac21f786de87a7c1794bd5e92c82",
        files: &[
            "nvidia/cudnn/lib/libcudnn.so.9",
            "nvidia/cudnn/lib/libcudnn_adv.so.9",
            "nvidia/cudnn/lib/libcudnn_cnn.so.9",
            "nvidia/cudnn/lib/libcudnn_engines_precompiled.so.9",
            "nvidia/cudnn/lib/libcudnn_engines_runtime_compiled.so.9",
            "nvidia/cudnn/lib/libcudnn_engines_tensor_ir.so.9",
            "nvidia/cudnn/lib/libcudnn_ext.so.9",
            "nvidia/cudnn/lib/libcudnn_graph.so.9",
            "nvidia/cudnn/lib/libcudnn_heuristic.so.9",
            "nvidia/cudnn/lib/libcudnn_ops.so.9",
            "nvidia_cudnn_cu13-9.29.0.40.dist-info/licenses/LICENSE",
        ],
    },
    Wheel {
        package: "nvidia-cufft",
        version: "12.4.0.43",
        licence: NVIDIA,
        size: 161_750_089,
        only_for_running: true,
        sha256: "0e8385013596b112d29c9ce8c63dc575b308d77636c7169104e18714f03961a8",
        files: &[
            "nvidia/cu13/lib/libcufft.so.12",
            "nvidia_cufft-12.4.0.43.dist-info/licenses/License.txt",
        ],
    },
    Wheel {
        package: "nvidia-nccl-cu13",
        version: "2.32.7",
        licence: NVIDIA,
        size: 206_591_681,
        only_for_running: true,
        sha256: "aeb74cd018c1825f5bd5a7c3420a288c648001368b85ac3c5569aa4e7658d4ca",
        files: &[
            "nvidia/nccl/lib/libnccl.so.2",
            "nvidia_nccl_cu13-2.32.7.dist-info/licenses/License.txt",
        ],
    },
    Wheel {
        package: "nvidia-cuda-nvrtc",
        version: "13.4.92",
        licence: NVIDIA,
        size: 53_301_733,
        only_for_running: true,
        sha256: "5ce8c97b00b232c4f50c8c4b5a3b68cafee08bdb82ea86f2052ff01d03194f4a",
        files: &[
            "nvidia/cu13/lib/libnvrtc-builtins.so.13.4",
            "nvidia/cu13/lib/libnvrtc.so.13",
            "nvidia_cuda_nvrtc-13.4.92.dist-info/licenses/License.txt",
        ],
    },
    Wheel {
        package: "nvidia-nvjitlink",
        version: "13.4.92",
        licence: NVIDIA,
        size: 42_452_378,
        only_for_running: true,
        sha256: "e0391f24ed94ec879b84e3da4d4ec320c879aff681f2c7a638462f7199284323",
        files: &[
            "nvidia/cu13/lib/libnvJitLink.so.13",
            "nvidia_nvjitlink-13.4.92.dist-info/licenses/License.txt",
        ],
    },
    Wheel {
        package: "nvidia-cuda-cupti",
        version: "13.4.92",
        licence: NVIDIA,
        size: 13_058_283,
        only_for_running: true,
        sha256: "037b561575e6983bc4fe1caae644d7a296a8367f451bf6c2a3194f4d0765431c",
        files: &[
            "nvidia/cu13/lib/libcupti.so.13",
            "nvidia/cu13/lib/libnvperf_host.so",
            "nvidia/cu13/lib/libnvperf_target.so",
            "nvidia_cuda_cupti-13.4.92.dist-info/licenses/License.txt",
        ],
    },
];
