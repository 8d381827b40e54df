//! Giving a kernel call's buffers their types.

use bytemuck::Pod;
use zmlc_kernels::{Affine, Branch, Float, Floats, Matrix, Misfit, Norm};

use zmlc_kernel_abi::{AffineCall, BranchCall, MatrixCall, NormCall};

#[inline]
pub(super) fn cast<T: Pod>(bytes: &[u8]) -> Result<&[T], Misfit> {
    bytemuck::try_cast_slice(bytes).map_err(|_| Misfit("alignment"))
}

#[inline]
pub(super) fn floats(out: &mut [u8]) -> Result<&mut [f32], Misfit> {
    bytemuck::try_cast_slice_mut(out).map_err(|_| Misfit("alignment"))
}

/// The operands that have not been taken yet.
pub(super) struct Operands<'a> {
    buffers: &'a [&'a [u8]],
    places: std::slice::Iter<'a, u8>,
}

impl<'a> Operands<'a> {
    #[inline(always)]
    pub fn new(buffers: &'a [&'a [u8]], places: &'a [u8]) -> Operands<'a> {
        Operands { buffers, places: places.iter() }
    }

    #[inline(always)]
    pub fn bytes(&mut self) -> Result<&'a [u8], Misfit> {
        let buffer = self.places.next().and_then(|&place| self.buffers.get(usize::from(place)));
        buffer.copied().ok_or(Misfit("list of operands"))
    }

    #[inline(always)]
    pub fn slice<T: Pod>(&mut self) -> Result<&'a [T], Misfit> {
        cast(self.bytes()?)
    }

    #[inline(always)]
    pub fn index(&mut self) -> Result<i32, Misfit> {
        self.slice()?.first().copied().ok_or(Misfit("index"))
    }

    #[inline(always)]
    fn floats(&mut self, float: Float) -> Result<Floats<'a>, Misfit> {
        Floats::new(float, self.bytes()?)
    }

    #[inline(always)]
    fn bias(&mut self, float: Option<Float>) -> Result<Option<Floats<'a>>, Misfit> {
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
    pub fn branch<'b>(
        &mut self,
        call: &BranchCall,
        out: &'b mut [f32],
    ) -> Result<Branch<'b>, Misfit>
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
