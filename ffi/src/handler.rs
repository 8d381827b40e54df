//! The C functions that XLA calls.

use std::{
    ffi::CString,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

use zmlc_pjrt_sys::xla_ffi as sys;
use zmlc_shape::Escaped;

use crate::{CustomOp, Gpu, OpError, attributes::Attribute, bindings::Bindings, frame::Frame};

/// The one target of all traced ops. XLA needs a handler before it compiles, and this one is always there.
pub const TARGET: &str = "zmlc.call";
/// The target of zmlc's own CPU kernels. Its calls have no attributes.
pub const KERNEL_TARGET: &str = "zmlc.kernel";
/// The attribute of a [`TARGET`] call that holds the op's name.
pub const NAME: &str = "name";
/// The attribute that holds its version.
pub const VERSION: &str = "version";
/// The attribute that holds its own attributes.
pub const ATTRIBUTES: &str = "attributes";
/// The type id under which an execute context holds a pointer to its [`Bindings`]: "zmlc" in ASCII.
pub const BINDINGS_TYPE: i64 = 0x7a6d_6c63;
/// How the message of every failure in a handler begins.
pub const FAILURE: &str = "custom op `";

/// An XLA FFI handler. It must be called only in contexts that hold live [`Bindings`].
pub type Handler = unsafe extern "C" fn(*mut sys::XLA_FFI_CallFrame) -> *mut sys::XLA_FFI_Error;

/// A frame says nothing of its target or platform, so each pair gets a function of its own.
macro_rules! for_platform {
    ($gpu:expr, <$($op:ident)?> $name:expr) => {
        match $gpu {
            None => for_platform!(@one None, <$($op)?> $name),
            Some(Gpu::Cuda) => for_platform!(@one Some(Gpu::Cuda), <$($op)?> $name),
            Some(Gpu::Rocm) => for_platform!(@one Some(Gpu::Rocm), <$($op)?> $name),
        }
    };
    (@one $gpu:expr, <$($op:ident)?> $name:expr) => {{
        unsafe extern "C" fn handler<$($op: CustomOp)?>(frame: *mut sys::XLA_FFI_CallFrame) -> *mut sys::XLA_FFI_Error {
            let target: Option<&str> = $name;
            // SAFETY: the contract of `Handler`.
            unsafe { handle(&*frame, target, |frame, name| dispatch(frame, $gpu, name, target.is_some())) }
        }
        handler::<$($op)?>
    }};
}

/// The handler of [`TARGET`], for the CPU or a GPU.
pub fn shared_handler(gpu: Option<Gpu>) -> Handler {
    for_platform!(gpu, <> None)
}

/// The handler of a target that is itself called `O::NAME`.
pub fn named_handler<O: CustomOp>(gpu: Option<Gpu>) -> Handler {
    for_platform!(gpu, <O> Some(O::NAME))
}

/// The handler of [`KERNEL_TARGET`], for the CPU only.
pub fn kernel_handler() -> Handler {
    unsafe extern "C" fn handler(frame: *mut sys::XLA_FFI_CallFrame) -> *mut sys::XLA_FFI_Error {
        let run = |frame: Frame<'_>, _: &str| {
            let bindings = bindings(&frame)?;
            let kernels = bindings.kernels.as_deref().ok_or("is not bound")?;
            frame.with_bytes(|inputs, outputs| {
                bindings.timed(|| kernels.name(inputs), || kernels.run(inputs, outputs))
            })
        };
        // SAFETY: the contract of `Handler`.
        unsafe {
            handle(&*frame, Some(KERNEL_TARGET), |frame, name| run(frame, name).map_err(failed))
        }
    }
    handler
}

/// # Safety
/// The contract of [`Handler`].
#[inline]
unsafe fn handle(
    raw: &sys::XLA_FFI_CallFrame,
    target: Option<&str>,
    run: impl FnOnce(Frame<'_>, &str) -> Result<(), String>,
) -> *mut sys::XLA_FFI_Error {
    // SAFETY: a metadata query is a frame whose first extension says so; only its version is written,
    // which lies at the start of the struct in every FFI release.
    unsafe {
        if raw
            .extension_start
            .as_ref()
            .is_some_and(|extension| extension.type_ == sys::XLA_FFI_Extension_Metadata)
        {
            let metadata =
                (*raw.extension_start.cast::<sys::XLA_FFI_Metadata_Extension>()).metadata;
            let struct_size = size_of::<sys::XLA_FFI_Api_Version>();
            // 0.1 has all that is used here, and newer plugins accept it.
            let version = sys::XLA_FFI_Api_Version {
                struct_size,
                major_version: 0,
                minor_version: 1,
                ..Default::default()
            };
            (&raw mut (*metadata).api_version).write(version);
            return ptr::null_mut();
        }
    }
    // SAFETY: handlers are registered for the execute stage only.
    let frame = unsafe { Frame::new(raw) };
    let name = target.or_else(|| frame.attributes().text(NAME)).unwrap_or(TARGET);
    let deferred = || {
        // SAFETY: as above.
        bindings(&unsafe { Frame::new(raw) })
            .ok()?
            .deferred
            .as_ref()
            .filter(|_| name != KERNEL_TARGET)
    };
    let problem = match catch_unwind(AssertUnwindSafe(|| run(frame, name))) {
        Ok(Ok(())) => return ptr::null_mut(),
        Ok(Err(problem)) => problem,
        Err(panic) => {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or_else(|| panic.downcast_ref().copied());
            format!("panicked: {}", text.unwrap_or("(no message)"))
        }
    };
    let message = format!("{FAILURE}{}` {problem}", Escaped(name));
    if let Some(first) = deferred() {
        first.get_or_init(|| message);
        return ptr::null_mut();
    }
    let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
    let mut args = sys::XLA_FFI_Error_Create_Args {
        message: message.as_ptr(),
        errc: sys::XLA_FFI_Error_Code_UNKNOWN,
        ..Default::default()
    };
    args.struct_size = size_of_val(&args);
    // SAFETY: the table is live, always has this function, and XLA copies the message.
    unsafe { (*raw.api).XLA_FFI_Error_Create.map_or(ptr::null_mut(), |create| create(&mut args)) }
}

fn dispatch(
    frame: Frame<'_>,
    gpu: Option<Gpu>,
    name: &str,
    own_target: bool,
) -> Result<(), String> {
    let dictionary = frame.attributes();
    let (version, attributes) = match dictionary.get(VERSION).map_err(failed)? {
        _ if own_target => (None, dictionary.whole().map(Some)),
        Some(Attribute::Int(version)) => (Some(version as u32), dictionary.get(ATTRIBUTES)),
        _ => return Err(failed("the call has no version".into())),
    };
    let bindings = bindings(&frame).map_err(failed)?;
    if bindings.failure().is_some() {
        return Ok(());
    }
    let (op, attributes) = (bindings.find(name, version)?, attributes.map_err(failed)?);
    let outcome = bindings.timed(|| name.to_owned(), || op.run(frame, gpu, attributes));
    outcome.map_err(|error| failed(with_causes(&error)))
}

#[inline]
fn bindings<'a>(frame: &Frame<'a>) -> Result<&'a Bindings, String> {
    // SAFETY: frames are made only in handlers, by whose contract the context holds live bindings under this id.
    Ok(unsafe { &*frame.user_data(BINDINGS_TYPE)?.cast::<Bindings>() })
}

fn failed(problem: String) -> String {
    format!("failed: {problem}")
}

fn with_causes(error: &OpError) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"))
}

/// The GPU path, driven by a stand-in for XLA: a hand-built frame and function table.
#[cfg(test)]
mod tests {
    use std::{ffi::CStr, sync::Mutex};

    use super::*;
    use crate::{GpuCall, In, Out};

    #[derive(Default)]
    struct Probe(Mutex<String>);

    impl CustomOp for Probe {
        const NAME: &'static str = "probe";
        const GPUS: &'static [Gpu] = &[Gpu::Cuda];
        type Inputs<'a> = In<'a, f32>;
        type Outputs<'a> = Out<'a, u8>;
        type Attributes = ();

        fn cpu(&self, _: In<'_, f32>, _: Out<'_, u8>, (): ()) -> Result<(), OpError> {
            Err("device pointers reached the CPU body".into())
        }

        fn gpu(&self, call: GpuCall, (): ()) -> Result<(), OpError> {
            let (input, output) = (&call.inputs[0], &call.outputs[0]);
            *self.0.lock().unwrap() = format!(
                "{:?} {:?} {} {:?} {} {:?}",
                call.gpu, call.stream, input.shape, input.pointer, output.shape, output.pointer
            );
            Ok(())
        }
    }

    unsafe extern "C" fn context_get(
        args: *mut sys::XLA_FFI_ExecutionContext_Get_Args,
    ) -> *mut sys::XLA_FFI_Error {
        // SAFETY: the handler passes live arguments. The stand-in's context is the bindings themselves.
        unsafe { (*args).data = (*args).ctx.cast() };
        ptr::null_mut()
    }

    unsafe extern "C" fn stream_get(
        args: *mut sys::XLA_FFI_Stream_Get_Args,
    ) -> *mut sys::XLA_FFI_Error {
        // SAFETY: the handler passes live arguments.
        unsafe { (*args).stream = ptr::without_provenance_mut(0x57) };
        ptr::null_mut()
    }

    unsafe extern "C" fn error_create(
        args: *mut sys::XLA_FFI_Error_Create_Args,
    ) -> *mut sys::XLA_FFI_Error {
        // SAFETY: the handler passes a C string.
        unsafe { CStr::from_ptr((*args).message) }.to_owned().into_raw().cast()
    }

    #[test]
    fn a_gpu_body_gets_the_stream_and_checked_device_pointers() {
        let (probe, mut bindings) = (std::sync::Arc::new(Probe::default()), Bindings::default());
        bindings.insert(probe.clone());
        let api = sys::XLA_FFI_Api {
            XLA_FFI_ExecutionContext_Get: Some(context_get),
            XLA_FFI_Stream_Get: Some(stream_get),
            XLA_FFI_Error_Create: Some(error_create),
            ..Default::default()
        };
        let mut call = |input_dtype| {
            let mut dims = [2i64, 3];
            let dims = dims.as_mut_ptr();
            let buffer = |dtype, rank, at| sys::XLA_FFI_Buffer {
                dtype,
                rank,
                dims,
                data: ptr::without_provenance_mut(at),
                ..Default::default()
            };
            let (mut input, mut output) =
                (buffer(input_dtype, 2, 0x1000), buffer(sys::XLA_FFI_DataType_U8, 1, 0x2000));
            let (mut inputs, mut outputs) = ([(&raw mut input).cast()], [(&raw mut output).cast()]);
            let mut frame = sys::XLA_FFI_CallFrame {
                api: &raw const api,
                ctx: (&raw mut bindings).cast(),
                args: sys::XLA_FFI_Args {
                    size: 1,
                    args: inputs.as_mut_ptr(),
                    ..Default::default()
                },
                rets: sys::XLA_FFI_Rets {
                    size: 1,
                    rets: outputs.as_mut_ptr(),
                    ..Default::default()
                },
                ..Default::default()
            };
            // SAFETY: the frame is whole, and an error is the string that `error_create` made.
            unsafe {
                let error = named_handler::<Probe>(Some(Gpu::Cuda))(&mut frame);
                (!error.is_null()).then(|| CString::from_raw(error.cast()).into_string().unwrap())
            }
        };
        assert_eq!(call(sys::XLA_FFI_DataType_F32), None);
        assert_eq!(*probe.0.lock().unwrap(), "Cuda 0x57 f32[2, 3] 0x1000 u8[2] 0x2000");
        assert_eq!(
            call(sys::XLA_FFI_DataType_S32).unwrap(),
            "custom op `probe` failed: input 0 must be f32, but is i32"
        );
    }
}
