//! C functions as custom ops.

use std::ffi::{c_char, c_void};

use crate::{
    arrays::{zmlc_array, zmlc_shape},
    error::{guarded, zmlc_error},
    model::zmlc_load_options,
    pointers::{UserData, c_string, given, text},
};

/// An array for a custom op to fill. It starts as zeros or, if it is in place, as its old values.
#[repr(C)]
pub struct zmlc_output {
    /// Its type.
    pub shape: zmlc_shape,
    /// Its elements.
    pub data: *mut c_void,
}

/// One call of a custom op. All of it lives only until the op returns.
#[repr(C)]
pub struct zmlc_op_call {
    /// The inputs, whose number and types the op should check.
    pub inputs: *const zmlc_array,
    /// How many there are.
    pub input_count: usize,
    /// The outputs, likewise.
    pub outputs: *const zmlc_output,
    /// How many there are.
    pub output_count: usize,
    /// The attributes that the call was traced with, as JSON.
    pub attributes: *const c_char,
}

/// A custom op on the CPU. It returns NULL, or an error from zmlc_error_new, which zmlc frees.
/// It may run on several threads at once, and must not throw, jump out, or wait for a call on its platform.
pub type zmlc_op = Option<
    unsafe extern "C" fn(user_data: *mut c_void, call: &zmlc_op_call) -> Option<Box<zmlc_error>>,
>;

/// Has `op` serve the op that was traced with this name and version. Bit i of `in_place` is set if output i is in place.
/// `user_data` may be NULL, and must outlive all that is loaded with these options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_load_options_bind_op(
    options: Option<&mut zmlc_load_options>,
    name: *const c_char,
    version: u32,
    in_place: u64,
    op: zmlc_op,
    user_data: *mut c_void,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        // SAFETY: the header's rules.
        let name = unsafe { text("name", name) }?.to_owned();
        let (ops, op, data) =
            (&mut given("options", options)?.ops, given("op", op)?, UserData(user_data));
        ops.insert_fn(
            (name, version),
            in_place,
            move |inputs, outputs, attributes: serde_json::Value| {
                let inputs = Vec::from_iter(inputs.iter().map(|it| zmlc_array {
                    shape: zmlc_shape::new(it.dtype(), it.dims()),
                    data: it.bytes().as_ptr().cast(),
                }));
                let outputs = Vec::from_iter(outputs.iter_mut().map(|it| zmlc_output {
                    shape: zmlc_shape::new(it.dtype(), it.dims()),
                    data: it.bytes_mut().as_mut_ptr().cast(),
                }));
                let attributes = c_string(&attributes.to_string());
                let call = zmlc_op_call {
                    inputs: inputs.as_ptr(),
                    input_count: inputs.len(),
                    outputs: outputs.as_ptr(),
                    output_count: outputs.len(),
                    attributes: attributes.as_ptr(),
                };
                // SAFETY: the caller gave this function with this data, and all of `call` outlives it.
                unsafe { op(data.get(), &call) }.map_or(Ok(()), |error| Err(error.text().into()))
            },
        );
        Ok(())
    })
}
