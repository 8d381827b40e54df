//! A compiled program apart from any device.

use std::ptr;

use zmlc_pjrt_plugins::Plugin;
use zmlc_pjrt_sys::pjrt as sys;

use super::{Handle, borrowed, string};
use crate::{MemoryNeeds, Result};

/// `code`, which is StableHLO as text or bytecode, as PJRT takes it.
pub(super) fn mlir(code: &[u8]) -> sys::PJRT_Program {
    sys::PJRT_Program {
        struct_size: size_of::<sys::PJRT_Program>(),
        code: code.as_ptr().cast_mut().cast(),
        code_size: code.len(),
        format: c"mlir".as_ptr(),
        format_size: 4,
        ..Default::default()
    }
}

pub(crate) struct RawProgram {
    plugin: &'static Plugin,
    handle: Handle<sys::PJRT_Executable>,
}

impl RawProgram {
    /// # Safety
    /// `handle` must be null, or an executable of `plugin` that nothing else owns.
    pub(super) unsafe fn new(
        plugin: &'static Plugin,
        handle: *mut sys::PJRT_Executable,
    ) -> RawProgram {
        RawProgram { plugin, handle: Handle(handle) }
    }

    pub(super) fn outputs(&self) -> Result<usize> {
        // SAFETY: the executable is live.
        let args = unsafe {
            call!(
                self.plugin,
                "inspect an executable",
                PJRT_Executable_NumOutputs(PJRT_Executable_NumOutputs_Args {
                    executable: self.handle.0
                })
            )?
        };
        Ok(args.num_outputs)
    }

    pub fn serialize(&self) -> Result<Vec<u8>> {
        // SAFETY: the bytes live until their deleter runs.
        unsafe {
            let args = call!(
                self.plugin,
                "serialize an executable",
                PJRT_Executable_Serialize(PJRT_Executable_Serialize_Args {
                    executable: self.handle.0,
                })
            )?;
            let bytes =
                borrowed(args.serialized_bytes.cast::<u8>(), args.serialized_bytes_size).to_vec();
            if let Some(delete) = args.serialized_executable_deleter {
                delete(args.serialized_executable);
            }
            Ok(bytes)
        }
    }

    /// A serialized `HloModuleProtoWithConfig`.
    pub fn optimized_program(&self) -> Result<Vec<u8>> {
        let mut program =
            sys::PJRT_Program { struct_size: size_of::<sys::PJRT_Program>(), ..Default::default() };
        let fetch = |program: &mut sys::PJRT_Program| {
            // SAFETY: `code` is null, which asks for the size, or has room for `code_size` bytes.
            unsafe {
                call!(
                    self.plugin,
                    "inspect an executable",
                    PJRT_Executable_OptimizedProgram(PJRT_Executable_OptimizedProgram_Args {
                        executable: self.handle.0,
                        program: ptr::from_mut(program),
                    })
                )
            }
        };
        fetch(&mut program)?;
        let mut code = vec![0u8; program.code_size];
        program.code = code.as_mut_ptr().cast();
        fetch(&mut program)?;
        Ok(code)
    }

    /// XLA's estimate of the bytes that one call reads and writes, if the plugin gives one.
    pub fn bytes_accessed(&self) -> Option<u64> {
        // SAFETY: the executable is live, and owns the list, whose types say which value is set.
        unsafe {
            let args = call!(
                self.plugin,
                "measure an executable",
                PJRT_Executable_GetCostAnalysis(PJRT_Executable_GetCostAnalysis_Args {
                    executable: self.handle.0
                })
            );
            let args = args.ok()?;
            let found = borrowed(args.properties, args.num_properties).iter().find(|it| {
                it.type_ == sys::PJRT_NamedValue_kFloat
                    && string(it.name, it.name_size) == "bytes accessed"
            });
            Some(found?.__bindgen_anon_1.float_value as u64).filter(|&bytes| bytes > 0)
        }
    }

    pub fn memory_needs(&self) -> Result<MemoryNeeds> {
        // SAFETY: the executable is live.
        let stats = unsafe {
            call!(
                self.plugin,
                "measure an executable",
                PJRT_Executable_GetCompiledMemoryStats(
                    PJRT_Executable_GetCompiledMemoryStats_Args { executable: self.handle.0 }
                )
            )?
        };
        let bytes = |count: i64| count.max(0) as u64;
        Ok(MemoryNeeds {
            arguments: bytes(stats.argument_size_in_bytes),
            results: bytes(stats.output_size_in_bytes),
            aliased: bytes(stats.alias_size_in_bytes),
            temporaries: bytes(stats.temp_size_in_bytes),
        })
    }
}

impl Drop for RawProgram {
    fn drop(&mut self) {
        // SAFETY: we own the handle, and destroying a null one is allowed.
        let _ = unsafe {
            call!(
                self.plugin,
                "destroy an executable",
                PJRT_Executable_Destroy(PJRT_Executable_Destroy_Args { executable: self.handle.0 })
            )
        };
    }
}

#[test]
fn the_cpus_plugin_estimates_the_bytes_accessed() {
    let module = "func.func @main(%x: tensor<100xf32>) -> tensor<100xf32> {
        %y = stablehlo.negate %x : tensor<100xf32>
        return %y : tensor<100xf32>
    }";
    let platform = crate::Platform::new(
        &crate::PlatformOptions::default().kind(crate::PlatformKind::Cpu).cache(false),
    );
    let negate = platform.unwrap().compile_stablehlo(module, &Default::default()).unwrap();
    assert_eq!(negate.program.raw.program.bytes_accessed(), Some(800));
}
