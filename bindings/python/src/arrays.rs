//! Between NumPy's arrays and zmlc's.

use std::{path::PathBuf, ptr};

use numpy::{
    PY_ARRAY_API, PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods,
    npyffi::{NPY_ARRAY_WRITEABLE, NpyTypes, get_type_object},
};
use pyo3::{
    prelude::*,
    sync::PyOnceLock,
    types::{PyCapsule, PyDict, PyTuple},
};
use zmlc_runtime::internal::SharedBuffer;
use zmlc_runtime::{DType, Error, PlatformKind, Shape, Weights};

use crate::{
    dlpack,
    error::{Result, released, wrong},
};

/// Up to this many bytes, a copy takes less time than letting go of the GIL.
const SMALL: usize = 64 << 10;
/// From this many on, a copy would go to fresh pages, whose faults take longer still.
const LARGE: usize = 1 << 20;

/// NumPy's name for it, or that of the package ml_dtypes.
pub(crate) fn numpy_name(dtype: DType) -> String {
    match dtype {
        DType::BF16 => "bfloat16".into(),
        DType::F8E4M3FN => "float8_e4m3fn".into(),
        DType::F8E5M2 => "float8_e5m2".into(),
        _ if dtype.is_signed_integer() => format!("int{}", dtype.bits()),
        _ if dtype.is_unsigned_integer() => format!("uint{}", dtype.bits()),
        _ if dtype.is_float() => format!("float{}", dtype.bits()),
        _ => dtype.name().into(),
    }
}

fn helper<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("zmlc._arrays")?.getattr(name)
}

fn descriptor(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    static KNOWN: [PyOnceLock<Py<PyArrayDescr>>; DType::ALL.len()] =
        [const { PyOnceLock::new() }; _];
    let find = || {
        PyResult::Ok(helper(py, "dtype_named")?.call1((numpy_name(dtype),))?.cast_into()?.unbind())
    };
    Ok(KNOWN[dtype as usize].get_or_try_init(py, find)?.bind(py).clone())
}

fn dtype_of(descriptor: &Bound<'_, PyArrayDescr>) -> Result<DType> {
    let has_kind = |it: &DType| match descriptor.kind() {
        b'f' => it.is_float() && *it != DType::BF16 && it.bits() > 8,
        b'i' => it.is_signed_integer(),
        b'u' => it.is_unsigned_integer(),
        _ => false,
    };
    // NumPy's own types have the low numbers. Asking for a name is slow.
    let bits = if descriptor.num() < 256 { 8 * descriptor.itemsize() } else { 0 };
    let all = || DType::ALL.iter().copied();
    if let Some(dtype) = all().find(|it| it.bits() == bits && has_kind(it)) {
        return Ok(dtype);
    }
    let name: String = descriptor.getattr("name")?.extract()?;
    all()
        .find(|&it| numpy_name(it) == name)
        .ok_or_else(|| wrong(format!("zmlc has no dtype for {name}")))
}

fn data(array: &Bound<'_, PyUntypedArray>) -> *mut std::ffi::c_char {
    // SAFETY: it is an array.
    unsafe { (*numpy::npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data }
}

/// A row-major array in this machine's byte order.
pub(crate) struct Host<'py> {
    array: Bound<'py, PyUntypedArray>,
    dtype: DType,
}

impl<'py> Host<'py> {
    /// It is `object`'s own memory if that is laid out so. Python's numbers and lists become `expected`.
    pub fn of(
        object: &Bound<'py, PyAny>,
        expected: impl FnOnce() -> Option<DType>,
    ) -> Result<Host<'py>> {
        let py = object.py();
        let object = match object.is_instance_of::<PyUntypedArray>() {
            true => object.clone(),
            false => helper(py, "array_or_capsule")?.call1((object, expected().map(numpy_name)))?,
        };
        let (mut array, dtype) = match object.cast_into::<PyUntypedArray>() {
            Ok(array) => dtype_of(&array.dtype()).map(|dtype| (array, dtype))?,
            Err(other) => {
                dlpack::view(other.into_inner().cast::<PyCapsule>().map_err(PyErr::from)?)?
            }
        };
        if !array.is_c_contiguous() || array.dtype().is_native_byteorder() == Some(false) {
            array = helper(py, "row_major")?.call1((array,))?.cast_into().map_err(PyErr::from)?;
        }
        Ok(Host { array, dtype })
    }

    pub fn shape(&self) -> Shape {
        Shape::new(self.dtype, self.array.shape().iter().copied())
    }

    pub fn bytes(&self) -> &[u8] {
        match self.array.len() * self.dtype.size() {
            0 => &[],
            // SAFETY: the array is contiguous, and keeps its memory. As with NumPy's own functions, Python
            // code that writes to it meanwhile gets what it gets.
            len => unsafe { std::slice::from_raw_parts(data(&self.array).cast(), len) },
        }
    }
}

/// Data, any strides, and the object that keeps the data.
type View<'a, 'py> = (*mut u8, Option<&'a [isize]>, &'a Bound<'py, PyAny>);

/// A read-only view, or else one with memory of its own, which holds nothing yet.
///
/// # Safety
/// A view's data must have these sizes and strides.
pub(crate) unsafe fn new_array<'py>(
    element: Bound<'py, PyArrayDescr>,
    sizes: &[isize],
    view: Option<View<'_, 'py>>,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    let (py, data) = (element.py(), view.map_or(ptr::null_mut(), |it| it.0));
    let strides = view.and_then(|it| it.1).map_or(ptr::null(), <[isize]>::as_ptr);
    // SAFETY: the caller's promise. NumPy only reads the lists, and takes the references that it is given.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            get_type_object(py, NpyTypes::PyArray_Type),
            element.into_dtype_ptr(),
            sizes.len() as i32,
            sizes.as_ptr().cast_mut(),
            strides.cast_mut(),
            data.cast(),
            0,
            ptr::null_mut(),
        );
        let array =
            Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked::<PyUntypedArray>();
        if let Some((.., owner)) = view {
            PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_array_ptr(), owner.clone().into_ptr());
        }
        Ok(array)
    }
}

fn unfilled<'py>(py: Python<'py>, shape: &Shape) -> PyResult<Bound<'py, PyUntypedArray>> {
    let sizes = Vec::from_iter(shape.sizes().map(|size| size as isize));
    // SAFETY: it is no view.
    unsafe { new_array(descriptor(py, shape.dtype())?, &sizes, None) }
}

/// The arrays of a file, by name.
#[pyfunction]
pub(crate) fn read_arrays(py: Python<'_>, path: PathBuf) -> Result<Bound<'_, PyDict>> {
    let (file, arrays) = (Weights::open(path).map_err(Error::from)?, PyDict::new(py));
    for (name, shape) in file.iter() {
        let (read, array) = (file.read(name).map_err(Error::from)?, unfilled(py, shape)?);
        let bytes = read.bytes();
        // SAFETY: the array has that many bytes, and nothing else has the array yet.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), data(&array).cast(), bytes.len()) };
        arrays.set_item(name, array)?;
    }
    Ok(arrays)
}

/// A new array with a copy of the buffer. `is_ready` says that this cannot wait for a program.
pub(crate) fn download<'py>(
    py: Python<'py>,
    buffer: &zmlc_runtime::Buffer,
    is_ready: bool,
) -> Result<Bound<'py, PyUntypedArray>> {
    let len = buffer.shape().byte_size();
    let array = unfilled(py, buffer.shape())?;
    // SAFETY: the array has that many bytes, and nothing else has the array yet.
    let room = unsafe { std::slice::from_raw_parts_mut(data(&array).cast(), len) };
    let mut copy = || {
        buffer
            .with_bytes(|bytes| _ = <[std::mem::MaybeUninit<u8>]>::write_copy_of_slice(room, bytes))
    };
    let is_quick = is_ready
        && len <= SMALL
        && buffer.devices().all(|it| it.platform_kind() == PlatformKind::Cpu);
    if is_quick {
        copy()?
    } else {
        released(py, copy)?
    }
    Ok(array)
}

/// Keeps the memory of a result, for the array that lies in it.
#[pyclass(frozen, module = "zmlc")]
struct ResultMemory(#[expect(dead_code)] Box<dyn Send + Sync>);

/// An array of a call's result. A large one that lies on the host is not copied.
pub(crate) fn take<'py>(
    py: Python<'py>,
    buffer: zmlc_runtime::Buffer,
) -> Result<Bound<'py, PyUntypedArray>> {
    if buffer.shape().byte_size() < LARGE {
        return download(py, &buffer, true);
    }
    let shape = buffer.shape().clone();
    let memory = match buffer.into_host_memory() {
        Ok(memory) => memory,
        Err(buffer) => return download(py, &buffer, true),
    };
    let (start, sizes) = (
        ptr::with_exposed_provenance_mut(memory.address),
        Vec::from_iter(shape.sizes().map(|it| it as isize)),
    );
    let owner = Bound::new(py, ResultMemory(Box::new(memory)))?.into_any();
    // SAFETY: the memory holds an array of that shape, which nothing else reads or writes.
    unsafe {
        let array = new_array(descriptor(py, shape.dtype())?, &sizes, Some((start, None, &owner)))?;
        (*numpy::npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).flags |= NPY_ARRAY_WRITEABLE;
        Ok(array)
    }
}

/// An array on a device. It never changes, but `donate` lets a call take its memory.
#[pyclass(frozen, module = "zmlc")]
pub(crate) struct Buffer(pub SharedBuffer);

/// What `Buffer.donate` gives.
#[pyclass(frozen, module = "zmlc")]
pub(crate) struct Donation(pub Py<Buffer>);

#[pymethods]
impl Buffer {
    /// The size of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.shape.sizes())
    }

    /// NumPy's name for its dtype.
    #[getter]
    fn dtype(&self) -> String {
        numpy_name(self.0.shape.dtype())
    }

    /// Whether a call has taken its memory.
    #[getter]
    fn donated(&self) -> bool {
        self.0.is_donated()
    }

    /// An argument that lets a donated input take this buffer's memory, instead of a copy. To use the buffer after that call is an error.
    fn donate(this: Py<Self>) -> Donation {
        Donation(this)
    }

    /// A copy on the host.
    fn numpy<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyUntypedArray>> {
        download(py, &*self.0.lend()?, false)
    }

    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> Result<Bound<'py, PyAny>> {
        if copy == Some(false) {
            return Err(wrong("a buffer reaches the host only as a copy"));
        }
        let array = self.numpy(py)?.into_any();
        Ok(dtype.map_or(Ok(array.clone()), |dtype| array.call_method1("astype", (dtype,)))?)
    }

    #[pyo3(signature = (**options))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        options: Option<&Bound<'py, PyDict>>,
    ) -> Result<Bound<'py, PyAny>> {
        Ok(self.numpy(py)?.call_method("__dlpack__", (), options)?)
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (1, 0)
    }

    fn __repr__(&self) -> String {
        format!("zmlc.Buffer({}{})", self.0.shape, if self.donated() { ", donated" } else { "" })
    }
}
