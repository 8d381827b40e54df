//! Giving a kernel call's buffers their types.

use std::{ops::Range, slice};

use bytemuck::Pod;
use zmlc_ffi::internal::KernelOutput;
use zmlc_kernels::{
    Affine, Branch, Elements, Finish, Float, Floats, Ids, LookUp, Matrix, Misfit, Norm, Out,
    OutBytes, Stage,
};

use zmlc_kernel_abi::{
    AffineCall, BranchCall, ConvCall, Description, LookUpCall, MapCall, MatrixCall, NormCall,
    Residual,
};

#[inline]
pub(super) fn cast<T: Pod>(bytes: &[u8]) -> Result<&[T], Misfit> {
    bytemuck::try_cast_slice(bytes).map_err(|_| Misfit("alignment"))
}

/// An output that the kernel fills with floats.
#[inline]
pub(super) fn floats<'a>(out: &'a mut KernelOutput<'_>) -> Result<Out<'a>, Misfit> {
    match out {
        KernelOutput::Fresh(bytes) => Out::uninit(bytes),
        KernelOutput::InPlace(bytes) => match bytemuck::try_cast_slice_mut::<_, f32>(bytes) {
            Ok(floats) => Ok(floats.into()),
            Err(_) => Err(Misfit("alignment")),
        },
    }
}

/// An output that the kernel fills with anything else.
#[inline]
pub(super) fn bytes<'a>(out: &'a mut KernelOutput<'_>) -> OutBytes<'a> {
    match out {
        KernelOutput::Fresh(bytes) => (&mut **bytes).into(),
        KernelOutput::InPlace(bytes) => (&mut **bytes).into(),
    }
}

/// An output that the kernel changes only in part.
#[inline]
pub(super) fn updated<'a>(out: &'a mut KernelOutput<'_>) -> Result<&'a mut [u8], Misfit> {
    match out {
        KernelOutput::InPlace(bytes) => Ok(bytes),
        KernelOutput::Fresh(_) => Err(Misfit("cache")),
    }
}

/// The operands that have not been taken yet.
pub(super) struct Operands<'a> {
    buffers: &'a [&'a [u8]],
    places: slice::Iter<'a, u8>,
    parts: slice::Iter<'a, Option<Range<usize>>>,
}

impl<'a> Operands<'a> {
    #[inline(always)]
    pub fn new(buffers: &'a [&'a [u8]], description: &'a Description) -> Operands<'a> {
        Operands { buffers, places: description.buffers.iter(), parts: description.parts.iter() }
    }

    #[inline(always)]
    pub fn bytes(&mut self) -> Result<&'a [u8], Misfit> {
        let buffer = self.places.next().and_then(|&place| self.buffers.get(usize::from(place)));
        let bytes = match self.parts.next() {
            Some(Some(part)) => buffer.and_then(|buffer| buffer.get(part.clone())),
            _ => buffer.copied(),
        };
        bytes.ok_or(Misfit("list of operands"))
    }

    #[inline(always)]
    pub fn slice<T: Pod>(&mut self) -> Result<&'a [T], Misfit> {
        cast(self.bytes()?)
    }

    /// A convolution's operands after its input.
    pub fn stage(&mut self, call: &ConvCall) -> Result<Stage<'a>, Misfit> {
        let (weights, bias) = (self.slice()?, self.bias(call.bias.then_some(Float::F32))?);
        let mut finish = Finish { bias, activation: call.activation, ..Finish::default() };
        match call.residual {
            Some(Residual::BeforeActivation) => finish.before = Some(self.slice()?),
            Some(Residual::AfterActivation) => finish.after = Some(self.slice()?),
            None => {}
        }
        Ok(Stage { layout: call.layout, weights, finish })
    }

    pub fn elements(&mut self, map: &MapCall) -> Result<Vec<Elements<'a>>, Misfit> {
        map.operands.iter().map(|&it| Elements::new(it, self.bytes()?)).collect()
    }

    pub fn look_up<'b>(&mut self, call: &LookUpCall, out: Out<'b>) -> Result<LookUp<'b>, Misfit>
    where
        'a: 'b,
    {
        let ids = if call.is_wide { Ids::I64(self.slice()?) } else { Ids::I32(self.slice()?) };
        Ok(LookUp { table: self.matrix(&call.table)?, ids, places: call.ids, out })
    }

    pub fn scalar<T: Pod>(&mut self) -> Result<T, Misfit> {
        if let &[value] = self.slice()? { Ok(value) } else { Err(Misfit("scalar")) }
    }

    #[inline(always)]
    pub fn index(&mut self) -> Result<i32, Misfit> {
        self.slice()?.first().copied().ok_or(Misfit("index"))
    }

    #[inline(always)]
    pub fn floats(&mut self, float: Float) -> Result<Floats<'a>, Misfit> {
        Floats::new(float, self.bytes()?)
    }

    #[inline(always)]
    pub fn bias(&mut self, float: Option<Float>) -> Result<Option<Floats<'a>>, Misfit> {
        float.map(|float| self.floats(float)).transpose()
    }

    #[inline(always)]
    pub fn norm(
        &mut self,
        &NormCall { centered, eps, weight, bias }: &NormCall,
    ) -> Result<Norm<'a>, Misfit> {
        Ok(Norm { centered, eps, weight: self.floats(weight)?, bias: self.bias(bias)? })
    }

    #[inline(always)]
    pub fn matrix(&mut self, call: &MatrixCall) -> Result<Matrix<'a>, Misfit> {
        let (stack, size) = (self.bytes()?, Matrix::size(call.encoding, call.sizes));
        let start = match call.layer {
            Some(layer) => layer.saturating_mul(size),
            None => {
                let layer = usize::try_from(self.index()?).unwrap_or(0);
                layer.saturating_mul(size).min(stack.len().saturating_sub(size))
            }
        };
        let bytes = stack.get(start..start.saturating_add(size)).ok_or(Misfit("matrix"))?;
        Matrix::new(call.encoding, call.sizes, bytes)
    }

    #[inline(always)]
    fn affine(&mut self, call: &AffineCall) -> Result<Affine<'a>, Misfit> {
        Ok(Affine { matrix: self.matrix(&call.matrix)?, bias: self.bias(call.bias)? })
    }

    #[inline(always)]
    pub fn branch<'b>(&mut self, call: &BranchCall, out: Out<'b>) -> Result<Branch<'b>, Misfit>
    where
        'a: 'b,
    {
        let mut branch = Branch::new(self.affine(&call.affine)?, out);
        branch.activation = call.activation;
        branch.factor = call.factor.as_ref().map(|factor| self.affine(factor)).transpose()?;
        branch.residual = call.residual.then(|| self.slice()).transpose()?;
        Ok(branch)
    }
}
