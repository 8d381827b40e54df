//! What the real CUDA plugin can confirm on a machine that has no GPU.

use prost::Message;
use zmlc_ffi::internal::TARGET;
use zmlc_pjrt_plugins::{Plugin, locate};

use super::{
    RawProfiler,
    client::{Setting, create, gpu_settings},
    is_registered,
};
use crate::{
    PlatformKind::Cuda, custom::register_shared, platform::gpu::GpuOptions, profile::device_trace,
};

fn plugin() -> &'static Plugin {
    Plugin::load(&locate(Cuda).unwrap()).unwrap()
}

#[test]
#[ignore = "needs the CUDA plugin"]
fn handlers_register_without_a_client() {
    register_shared(plugin(), Cuda).unwrap();
    assert!(is_registered(plugin(), TARGET));
}

#[test]
#[ignore = "needs the CUDA plugin"]
fn client_options_have_the_names_and_types_that_it_takes() {
    let error = |settings: &[_]| create(plugin(), settings).err().map(|error| error.to_string());
    let all =
        GpuOptions { memory_fraction: Some(0.5), preallocate: Some(false), visible: Some(vec![0]) };
    // It checks the options before it looks for a GPU.
    assert_eq!(error(&gpu_settings(&all)), error(&[]));
    for (name, _) in gpu_settings(&all) {
        assert!(error(&[(name, Setting::Integer(1))]).unwrap().contains(name));
    }
}

#[test]
#[ignore = "needs the CUDA plugin"]
fn the_profiler_gives_a_valid_xspace() {
    #[derive(Message)]
    struct Space {
        #[prost(bytes, repeated, tag = "1")]
        planes: Vec<Vec<u8>>,
    }

    let start = || RawProfiler::start(plugin(), Cuda, &device_trace::options());
    drop(start().unwrap());
    let profiler = start().unwrap();
    assert!(start().err().unwrap().to_string().contains("already"));
    let data = profiler.finish().unwrap();
    let space = Space::decode(&data[..device_trace::message_len(&data)]).unwrap();
    assert!(!space.planes.is_empty());
}
