//! Reading an `XLA_FFI_CallFrame`.

use std::{ffi::c_void, ops::Range, ptr, slice};

use smallvec::SmallVec;
use zmlc_pjrt_sys::xla_ffi as sys;
use zmlc_shape::{AlignedBytes, Array, DType, Scalar, Shape};

use crate::{
    AnyIn, AnyOut, DeviceSlice, Gpu, GpuCall,
    attributes::Attribute,
    bindings::KernelOutput,
    buffers::{Data, Slots},
    primitive::dtype_from_xla,
};

pub(crate) type List<T> = SmallVec<[T; 4]>;

/// A call in progress. There is one for each call, which makes it the right to write the outputs.
pub(crate) struct Frame<'a>(&'a sys::XLA_FFI_CallFrame);

/// # Safety
/// Unless `len` is 0, `data` must point at `len` values that live for `'a`.
unsafe fn borrowed<'a, T>(data: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(data, len) } }
}

impl<'a> Frame<'a> {
    /// # Safety
    /// `frame` must be as XLA passes it to a handler's execute stage, and be wrapped only once.
    pub unsafe fn new(frame: &'a sys::XLA_FFI_CallFrame) -> Self {
        Frame(frame)
    }

    pub fn attributes(&self) -> Dictionary<'a> {
        Dictionary(&self.0.attrs)
    }

    /// What was put into the execute context under this type id.
    pub fn user_data(&self, type_id: i64) -> Result<*mut c_void, String> {
        let mut type_id = sys::XLA_FFI_TypeId { type_id };
        let mut args = sys::XLA_FFI_ExecutionContext_Get_Args {
            ctx: self.0.ctx,
            type_id: &raw mut type_id,
            ..Default::default()
        };
        args.struct_size = size_of_val(&args);
        // SAFETY: the frame's table and context are live, and zmlc runs nothing without a context.
        unsafe {
            self.check(
                (*self.0.api).XLA_FFI_ExecutionContext_Get.map(|get| get(&mut args)),
                "state",
            )?
        };
        Ok(args.data)
    }

    fn stream(&self) -> Result<*mut c_void, String> {
        let mut args = sys::XLA_FFI_Stream_Get_Args { ctx: self.0.ctx, ..Default::default() };
        args.struct_size = size_of_val(&args);
        // SAFETY: the frame's table and context are live.
        unsafe {
            self.check((*self.0.api).XLA_FFI_Stream_Get.map(|get| get(&mut args)), "stream")?
        };
        Ok(args.stream)
    }

    /// # Safety
    /// An error in `outcome` must be ours to destroy.
    unsafe fn check(
        &self,
        outcome: Option<*mut sys::XLA_FFI_Error>,
        what: &str,
    ) -> Result<(), String> {
        match outcome {
            Some(error) if error.is_null() => return Ok(()),
            Some(error) => {
                let mut args = sys::XLA_FFI_Error_Destroy_Args { error, ..Default::default() };
                args.struct_size = size_of_val(&args);
                // SAFETY: the caller's promise.
                unsafe { (*self.0.api).XLA_FFI_Error_Destroy.map(|destroy| destroy(&mut args)) };
            }
            None => {}
        }
        Err(format!("XLA did not supply its {what}"))
    }

    /// Lends the buffers of a host call as they are, without the checks and the clearing that
    /// [`Buffers::on_cpu`] does for a user's op. An input that shares memory with an output is lent as empty.
    #[inline]
    pub fn with_bytes(
        self,
        run: impl FnOnce(&[&[u8]], &mut [KernelOutput<'_>]) -> Result<(), String>,
    ) -> Result<(), String> {
        let sys::XLA_FFI_CallFrame { args, rets, .. } = self.0;
        let mut inputs = SmallVec::<[&[u8]; 12]>::new();
        // Each output's start and addresses, and whether an operand has filled them.
        let mut written = List::<(*mut u8, Range<usize>, bool)>::new();
        let overlap = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
        // SAFETY: both lists hold `size` buffers in host memory. XLA keeps inputs unchanged for the
        // call and outputs are ours to write; nothing that is lent overlaps an output. An output
        // that is the very memory of an operand is initialized, and no other is taken to be.
        let mut outputs: List<KernelOutput<'_>> = unsafe {
            for &buffer in borrowed(rets.rets, rets.size as usize) {
                let raw = Raw::new(buffer)?;
                let span = raw.span();
                if span.is_empty() || written.iter().any(|other| overlap(&span, &other.1)) {
                    return Err("an output is empty, or shares memory with another".into());
                }
                written.push((raw.data, span, false));
            }
            for &buffer in borrowed(args.args, args.size as usize) {
                let raw = Raw::new(buffer)?;
                let span = raw.span();
                let mut len = span.len();
                for (_, output, filled) in written.iter_mut().filter(|it| overlap(&span, &it.1)) {
                    (len, *filled) = (0, *filled || span == *output);
                }
                inputs.push(borrowed(raw.data, len));
            }
            let lend = |&(data, ref span, filled): &(*mut u8, Range<usize>, bool)| match filled {
                true => KernelOutput::InPlace(slice::from_raw_parts_mut(data, span.len())),
                false => KernelOutput::Fresh(slice::from_raw_parts_mut(data.cast(), span.len())),
            };
            written.iter().map(lend).collect()
        };
        run(&inputs, &mut outputs)
    }

    /// Matches the frame's buffers to an op's slots. The operands are the inputs, then one for each in-place output.
    pub fn into_buffers(
        self,
        input_slots: &Slots,
        output_slots: &Slots,
    ) -> Result<Buffers<'a>, String> {
        let sys::XLA_FFI_CallFrame { args, rets, .. } = self.0;
        // SAFETY: both lists hold `size` buffers, the only kind of argument and result there is.
        let (mut inputs, outputs) =
            unsafe { (Raw::list(args.args, args.size)?, Raw::list(rets.rets, rets.size)?) };
        output_slots.check("output", outputs.iter().map(|output| output.dtype))?;
        let mut starts = List::from_elem(None, outputs.len());
        for (index, output) in outputs.iter().enumerate().rev() {
            if output_slots.get(index).is_some_and(|slot| slot.in_place) {
                let start = inputs
                    .pop()
                    .filter(|start| (start.dtype, start.dims) == (output.dtype, output.dims));
                starts[index] = Some(
                    start
                        .ok_or_else(|| {
                            format!("in-place output {index} has no operand of its type")
                        })?
                        .data,
                );
            }
        }
        input_slots.check("input", inputs.iter().map(|input| input.dtype))?;
        Ok(Buffers { frame: self, inputs, outputs, starts })
    }
}

#[derive(Clone, Copy)]
struct Raw<'a> {
    dtype: DType,
    dims: &'a [usize],
    data: *mut u8,
}

impl<'a> Raw<'a> {
    /// # Safety
    /// `buffers` must hold `count` pointers to `XLA_FFI_Buffer`s that live for `'a`.
    unsafe fn list(buffers: *mut *mut c_void, count: i64) -> Result<List<Raw<'a>>, String> {
        // SAFETY: the caller's promise.
        unsafe { borrowed(buffers, count as usize).iter().map(|&one| Ok(Raw::new(one)?)).collect() }
    }

    /// # Safety
    /// `buffer` must point at an `XLA_FFI_Buffer` that lives for `'a`.
    #[inline]
    unsafe fn new(buffer: *mut c_void) -> Result<Raw<'a>, &'static str> {
        const { assert!(size_of::<usize>() == size_of::<i64>()) };
        // SAFETY: the caller's promise. Sizes are never negative, so they read as `usize`.
        unsafe {
            let buffer = &*buffer.cast::<sys::XLA_FFI_Buffer>();
            let dtype = dtype_from_xla(buffer.dtype)
                .ok_or("a buffer has a dtype that zmlc does not support")?;
            let dims = borrowed(buffer.dims.cast(), buffer.rank as usize);
            Ok(Raw { dtype, dims, data: buffer.data.cast() })
        }
    }

    fn len(&self) -> usize {
        self.dims.iter().product::<usize>() * self.dtype.size()
    }

    fn span(&self) -> Range<usize> {
        self.data.addr()..self.data.addr() + self.len()
    }

    fn overlaps(&self, other: &Raw<'_>) -> bool {
        let (a, b) = (self.span(), other.span());
        a.start.max(b.start) < a.end.min(b.end)
    }
}

/// A frame's buffers, known to fit an op.
pub(crate) struct Buffers<'a> {
    frame: Frame<'a>,
    inputs: List<Raw<'a>>,
    outputs: List<Raw<'a>>,
    /// For each in-place output, where its old values are.
    starts: List<Option<*mut u8>>,
}

impl<'a> Buffers<'a> {
    fn check_aliases(&self) -> Result<(), String> {
        let moved = |(output, start): (&Raw<'_>, &Option<*mut u8>)| {
            output.len() > 0 && start.is_some_and(|start| start != output.data)
        };
        match self.outputs.iter().zip(&self.starts).position(moved) {
            Some(index) => Err(format!("in-place output {index} is not aliased to its operand")),
            None => Ok(()),
        }
    }

    pub fn on_gpu(self, gpu: Gpu) -> Result<GpuCall, String> {
        self.check_aliases()?;
        let slice = |raw: &Raw<'_>| DeviceSlice {
            pointer: raw.data.cast(),
            shape: Shape::new(raw.dtype, raw.dims.iter().copied()),
        };
        let (inputs, outputs) =
            (self.inputs.iter().map(slice).collect(), self.outputs.iter().map(slice).collect());
        Ok(GpuCall { gpu, stream: self.frame.stream()?, inputs, outputs })
    }

    /// Only for a handler that was registered for the host.
    pub fn on_cpu(self) -> Result<(List<AnyIn<'a>>, List<AnyOut<'a>>), String> {
        self.check_aliases()?;
        if self
            .outputs
            .iter()
            .enumerate()
            .any(|(i, output)| self.outputs[..i].iter().any(|other| other.overlaps(output)))
        {
            return Err("two of its outputs share memory".into());
        }
        let mut inputs = List::new();
        for raw in &self.inputs {
            // SAFETY: XLA keeps an input unchanged for the call. If an output shares it, the borrow ends here.
            let lent = unsafe { borrowed(raw.data.cast_const(), raw.len()) };
            let odd_bools = raw.dtype == DType::Bool && lent.iter().any(|&byte| byte > 1);
            let bytes = if odd_bools || self.outputs.iter().any(|output| output.overlaps(raw)) {
                let mut copy = AlignedBytes::copy_of(lent).map_err(|error| error.to_string())?;
                copy.iter_mut().filter(|_| odd_bools).for_each(|byte| *byte = (*byte).min(1));
                Data::Copied(copy)
            } else {
                Data::Lent(lent)
            };
            inputs.push(AnyIn { dtype: raw.dtype, dims: raw.dims, bytes });
        }
        let mut outputs = List::new();
        for (raw, start) in self.outputs.iter().zip(&self.starts) {
            let data = if raw.len() == 0 { ptr::dangling_mut() } else { raw.data };
            // SAFETY: the output is ours to write, no other borrow overlaps it, and it is initialized
            // either by its operand or here.
            let bytes = unsafe {
                if start.is_none() {
                    data.write_bytes(0, raw.len());
                }
                slice::from_raw_parts_mut(data, raw.len())
            };
            if start.is_some() && raw.dtype == DType::Bool {
                bytes.iter_mut().for_each(|byte| *byte = (*byte).min(1));
            }
            outputs.push(AnyOut { dtype: raw.dtype, dims: raw.dims, bytes });
        }
        Ok((inputs, outputs))
    }
}

/// Attributes that live as long as the frame.
#[derive(Clone, Copy)]
pub(crate) struct Dictionary<'a>(&'a sys::XLA_FFI_Attrs);

impl<'a> Dictionary<'a> {
    fn entries(self) -> impl Iterator<Item = (&'a [u8], sys::XLA_FFI_AttrType, *mut c_void)> {
        let attrs = self.0;
        // SAFETY: the three lists each have `size` items.
        (0..attrs.size as usize).map(move |i| unsafe {
            (text(*attrs.names.add(i)), *attrs.types.add(i), *attrs.attrs.add(i))
        })
    }

    /// A string attribute, without copying it.
    pub fn text(self, name: &str) -> Option<&'a str> {
        let (_, _, value) = self.entries().find(|&(key, kind, _)| {
            key == name.as_bytes() && kind == sys::XLA_FFI_AttrType_STRING
        })?;
        // SAFETY: a string attribute is a span.
        str::from_utf8(unsafe { text(value.cast()) }).ok()
    }

    pub fn get(self, name: &str) -> Result<Option<Attribute>, String> {
        let found = self.entries().find(|(key, ..)| *key == name.as_bytes());
        // SAFETY: the kind and the value come from one entry.
        found.map(|(_, kind, value)| unsafe { read(kind, value) }).transpose()
    }

    pub fn whole(self) -> Result<Attribute, String> {
        let entry = |(key, kind, value)| {
            // SAFETY: the kind and the value come from one entry.
            let attribute = unsafe { read(kind, value) }?;
            Ok((String::from_utf8_lossy(key).into_owned(), attribute))
        };
        self.entries().map(entry).collect::<Result<_, _>>().map(Attribute::Dictionary)
    }
}

/// # Safety
/// `span` and its bytes must live for `'a`.
unsafe fn text<'a>(span: *const sys::XLA_FFI_ByteSpan) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { borrowed((*span).ptr.cast(), (*span).len) }
}

/// # Safety
/// `value` must be a live attribute of this kind.
unsafe fn read(kind: sys::XLA_FFI_AttrType, value: *mut c_void) -> Result<Attribute, String> {
    let unsupported = || "an attribute has a type that zmlc does not support".to_owned();
    let dtype =
        |code| dtype_from_xla(code).filter(|dtype| !dtype.is_complex()).ok_or_else(unsupported);
    // SAFETY: the caller's promise; each kind has the layout that it is cast to.
    unsafe {
        Ok(match kind {
            sys::XLA_FFI_AttrType_STRING => {
                Attribute::Text(String::from_utf8_lossy(text(value.cast())).into_owned())
            }
            sys::XLA_FFI_AttrType_DICTIONARY => Dictionary(&*value.cast()).whole()?,
            sys::XLA_FFI_AttrType_SCALAR => {
                let scalar = &*value.cast::<sys::XLA_FFI_Scalar>();
                let dtype = dtype(scalar.dtype)?;
                match Scalar::decode(dtype, borrowed(scalar.value.cast(), dtype.size())) {
                    Scalar::Bool(value) => Attribute::Bool(value),
                    Scalar::Int(value) => Attribute::Int(value),
                    other => Attribute::Float(other.to_f64()),
                }
            }
            sys::XLA_FFI_AttrType_ARRAY => {
                let array = &*value.cast::<sys::XLA_FFI_Array>();
                let shape = Shape::new(dtype(array.dtype)?, [array.size]);
                let bytes = borrowed(array.data.cast::<u8>(), shape.byte_size()).to_vec();
                let array = Array::from_bytes(shape, bytes).map_err(|error| error.to_string())?;
                let int = |scalar| {
                    if let Scalar::Int(value) = scalar { i64::try_from(value).ok() } else { None }
                };
                match array.dtype().is_float() {
                    true => Attribute::Floats(array.scalars().map(Scalar::to_f64).collect()),
                    false => Attribute::Ints(
                        array.scalars().map(int).collect::<Option<_>>().ok_or_else(unsupported)?,
                    ),
                }
            }
            _ => return Err(unsupported()),
        })
    }
}
