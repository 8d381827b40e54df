//! Viewing a DLPack tensor as a NumPy array. NumPy's own way refuses the dtypes that it lacks, such as bf16.

use std::ffi::c_void;

use numpy::PyUntypedArray;
use pyo3::{prelude::*, types::PyCapsule};
use zmlc_runtime::DType;

use crate::{
    arrays::new_array,
    error::{Result, wrong},
};

/// `DLTensor`, which also starts a `DLManagedTensor`.
#[repr(C)]
struct Tensor {
    data: *mut u8,
    device: [i32; 2],
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    sizes: *const i64,
    strides: *const i64,
    offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
struct Versioned {
    version: [u32; 2],
    manager: [*mut c_void; 2],
    flags: u64,
    tensor: Tensor,
}

/// The CPU, and the pinned host memory of CUDA and of ROCm.
const HOSTS: [i32; 3] = [1, 3, 11];

/// The array has opaque elements of the dtype's size, and keeps the capsule, whose own destructor frees the tensor.
pub(crate) fn view<'py>(
    capsule: &Bound<'py, PyCapsule>,
) -> Result<(Bound<'py, PyUntypedArray>, DType)> {
    // SAFETY: a capsule of each name holds that struct, of which every version starts with its number.
    let tensor: &Tensor = unsafe {
        match capsule.pointer_checked(Some(c"dltensor_versioned")) {
            Ok(pointer) => match pointer.cast::<u32>().read() {
                1 => &pointer.cast::<Versioned>().as_ref().tensor,
                major => {
                    return Err(wrong(format!("it has DLPack {major}, and zmlc reads version 1")));
                }
            },
            Err(_) => capsule.pointer_checked(Some(c"dltensor"))?.cast().as_ref(),
        }
    };
    let &Tensor { data, device: [device, _], rank, code, bits, lanes, sizes, strides, offset } =
        tensor;
    let name = match code {
        0 => format!("i{bits}"),
        1 => format!("u{bits}"),
        2 => format!("f{bits}"),
        4 => format!("bf{bits}"),
        5 => format!("complex{bits}"),
        6 => "bool".into(),
        10 => "f8e4m3fn".into(),
        12 => "f8e5m2".into(),
        _ => String::new(),
    };
    let dtype =
        name.parse::<DType>().ok().filter(|it| lanes == 1 && 8 * it.size() == usize::from(bits));
    let dtype = dtype.ok_or_else(|| {
        wrong(format!("zmlc has no dtype for DLPack's code {code} with {bits} bits"))
    })?;
    if !HOSTS.contains(&device) {
        return Err(wrong(format!(
            "it lies on DLPack's device type {device}; copy it to the host"
        )));
    }
    let list = |start: *const i64, unit| {
        // SAFETY: each list has an item for each axis.
        Vec::from_iter((0..rank).map(|at| unsafe { *start.offset(at as isize) } as isize * unit))
    };
    let (sizes, strides) =
        (list(sizes, 1), (!strides.is_null()).then(|| list(strides, dtype.size() as isize)));
    let element = numpy::PyArrayDescr::new(capsule.py(), format!("V{}", dtype.size()))?;
    let memory = (data.wrapping_add(offset as usize), strides.as_deref(), capsule.as_any());
    // SAFETY: the tensor has these sizes and strides, and lives as long as its capsule.
    Ok((unsafe { new_array(element, &sizes, Some(memory)) }?, dtype))
}
