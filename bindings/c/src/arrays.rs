//! Shapes, host arrays and device buffers.

use std::{
    ffi::{c_char, c_void},
    mem::MaybeUninit,
};

use zmlc_runtime::internal::SharedBuffer;
use zmlc_runtime::{DType, Shape};

use crate::{
    error::{Result, free, guarded, wrong, zmlc_error},
    model::zmlc_model,
    pointers::{given, hand_over, items, room},
};

/// One byte, which is 0 or 1.
pub const ZMLC_BOOL: u32 = 1;
/// A signed 4-bit integer, in a byte of its own.
pub const ZMLC_I4: u32 = 2;
/// int8_t.
pub const ZMLC_I8: u32 = 3;
/// int16_t.
pub const ZMLC_I16: u32 = 4;
/// int32_t.
pub const ZMLC_I32: u32 = 5;
/// int64_t.
pub const ZMLC_I64: u32 = 6;
/// An unsigned 4-bit integer, in a byte of its own.
pub const ZMLC_U4: u32 = 7;
/// uint8_t.
pub const ZMLC_U8: u32 = 8;
/// uint16_t.
pub const ZMLC_U16: u32 = 9;
/// uint32_t.
pub const ZMLC_U32: u32 = 10;
/// uint64_t.
pub const ZMLC_U64: u32 = 11;
/// An 8-bit float with 4 exponent bits and no infinities.
pub const ZMLC_F8E4M3FN: u32 = 12;
/// An 8-bit float with 5 exponent bits.
pub const ZMLC_F8E5M2: u32 = 13;
/// An IEEE half-precision float.
pub const ZMLC_F16: u32 = 14;
/// The upper half of a float.
pub const ZMLC_BF16: u32 = 15;
/// float.
pub const ZMLC_F32: u32 = 16;
/// double.
pub const ZMLC_F64: u32 = 17;
/// A pair of floats.
pub const ZMLC_COMPLEX64: u32 = 18;
/// A pair of doubles.
pub const ZMLC_COMPLEX128: u32 = 19;

const DTYPES: [(u32, DType); 19] = [
    (ZMLC_BOOL, DType::Bool),
    (ZMLC_I4, DType::I4),
    (ZMLC_I8, DType::I8),
    (ZMLC_I16, DType::I16),
    (ZMLC_I32, DType::I32),
    (ZMLC_I64, DType::I64),
    (ZMLC_U4, DType::U4),
    (ZMLC_U8, DType::U8),
    (ZMLC_U16, DType::U16),
    (ZMLC_U32, DType::U32),
    (ZMLC_U64, DType::U64),
    (ZMLC_F8E4M3FN, DType::F8E4M3FN),
    (ZMLC_F8E5M2, DType::F8E5M2),
    (ZMLC_F16, DType::F16),
    (ZMLC_BF16, DType::BF16),
    (ZMLC_F32, DType::F32),
    (ZMLC_F64, DType::F64),
    (ZMLC_COMPLEX64, DType::Complex64),
    (ZMLC_COMPLEX128, DType::Complex128),
];
const _: () = assert!(DTYPES.len() == DType::ALL.len());

fn dtype(number: u32) -> Option<DType> {
    DTYPES.iter().find(|it| it.0 == number).map(|it| it.1)
}

/// A dtype's name, such as "f32", or NULL if there is no such dtype. It is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_dtype_name(dtype: u32) -> *const c_char {
    static NAMES: std::sync::LazyLock<[std::ffi::CString; 19]> =
        std::sync::LazyLock::new(|| DTYPES.map(|it| crate::pointers::c_string(it.1.name())));
    DTYPES.iter().position(|it| it.0 == dtype).map_or(std::ptr::null(), |at| NAMES[at].as_ptr())
}

/// The type of an array, whose elements lie in row-major order.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct zmlc_shape {
    /// ZMLC_F32 or another dtype.
    pub dtype: u32,
    /// The number of axes.
    pub rank: usize,
    /// Their sizes.
    pub dims: *const usize,
    /// The bytes in all the elements. Where the caller gives it, it is checked against the rest.
    pub size: usize,
}

impl zmlc_shape {
    /// It points into `dims`.
    pub(crate) fn new(dtype: DType, dims: &[usize]) -> zmlc_shape {
        let number = DTYPES.iter().find(|it| it.1 == dtype).map_or(0, |it| it.0);
        let size = dims.iter().product::<usize>() * dtype.size();
        zmlc_shape { dtype: number, rank: dims.len(), dims: dims.as_ptr(), size }
    }
}

/// An array in the host's memory.
#[repr(C)]
pub struct zmlc_array {
    /// Its type.
    pub shape: zmlc_shape,
    /// Its elements.
    pub data: *const c_void,
}

impl zmlc_array {
    /// # Safety
    /// Its pointers are NULL, or have as many items as it says.
    pub(crate) unsafe fn read(&self) -> Result<(Shape, &[u8])> {
        let zmlc_shape { dtype: number, rank, dims, size } = self.shape;
        let dtype = dtype(number).ok_or_else(|| wrong(format!("there is no dtype {number}")))?;
        if rank > Shape::MAX_RANK {
            return Err(wrong(format!("an array cannot have {rank} axes")));
        }
        // SAFETY: the caller's promise.
        let shape = Shape::new(dtype, unsafe { items("dims", dims, rank) }?.iter().copied());
        shape.validate().map_err(wrong)?;
        if size != shape.byte_size() {
            return Err(wrong(format!(
                "{shape} has {} bytes, but its `size` is {size}",
                shape.byte_size()
            )));
        }
        // SAFETY: as above.
        Ok((shape, unsafe { items("data", self.data.cast(), size) }?))
    }
}

/// An array on a device. It never changes, unless it is given to zmlc_buffer_donate.
pub struct zmlc_buffer {
    pub(crate) shared: SharedBuffer,
    dims: Vec<usize>,
    pub(crate) may_be_taken: bool,
}

impl From<SharedBuffer> for zmlc_buffer {
    fn from(shared: SharedBuffer) -> zmlc_buffer {
        zmlc_buffer { dims: shared.shape.sizes().collect(), shared, may_be_taken: false }
    }
}

/// Copies an array to the model's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_buffer_upload(
    model: Option<&zmlc_model>,
    array: Option<&zmlc_array>,
    out: Option<&mut MaybeUninit<Box<zmlc_buffer>>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        // SAFETY: the header's rules.
        let (shape, bytes) = unsafe { given("array", array)?.read() }?;
        let device = given("model", model)?.loaded.device();
        hand_over(out, || Ok(SharedBuffer::upload(&device, shape, bytes)?.into()))
    })
}

/// Its `dims` live as long as the buffer.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_buffer_shape(
    buffer: Option<&zmlc_buffer>,
    out: Option<&mut MaybeUninit<zmlc_shape>>,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        let zmlc_buffer { shared, dims, .. } = given("buffer", buffer)?;
        given("out", out)?.write(zmlc_shape::new(shared.shape.dtype(), dims));
        Ok(())
    })
}

/// Copies the elements to `data`. `size` must be that of the buffer's shape.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn zmlc_buffer_read(
    buffer: Option<&zmlc_buffer>,
    data: *mut c_void,
    size: usize,
) -> Option<Box<zmlc_error>> {
    guarded(|| {
        let shared @ SharedBuffer { shape, .. } = &given("buffer", buffer)?.shared;
        if size != shape.byte_size() {
            return Err(wrong(format!(
                "{shape} has {} bytes, but `size` is {size}",
                shape.byte_size()
            )));
        }
        // SAFETY: the header's rules.
        let room = unsafe { room::<u8>("data", data.cast(), size) }?;
        Ok(shared.lend()?.with_bytes(|bytes| _ = room.write_copy_of_slice(bytes))?)
    })
}

/// Lets a call take the buffer's memory for a donated input, which saves a copy. The buffer is empty once that call's
/// program has started, and the caller still frees it. A call whose arguments are refused takes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_buffer_donate(buffer: Option<&mut zmlc_buffer>) -> Option<Box<zmlc_error>> {
    guarded(|| given("buffer", buffer).map(|it| it.may_be_taken = true))
}

/// Frees a buffer, whether or not it was donated.
#[unsafe(no_mangle)]
pub extern "C" fn zmlc_buffer_free(buffer: Option<Box<zmlc_buffer>>) {
    free(buffer);
}
