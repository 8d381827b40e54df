//! Layer norm and RMS norm, in a space of rows by features.
//!
//! The root of the variance says which axes are features, and of what. The result must then be that
//! input, less its mean, over the root, times at most one vector and plus at most another, in any order.

use zmlc_runtime::{Array, DType, shape};

use super::{
    access::{Access, Mode},
    is_moderate,
    reader::{REDUCED, Reader, is_near},
};
use crate::{
    ir::{Binary, Composite, Node, Op, Unary, ValueId},
    passes::{Builder, inverse, permuted},
};

/// The most sums and products between the root and the result.
const DEEPEST: usize = 5;

pub(super) fn mark(
    reader: &Reader<'_>,
    build: &mut Builder<'_>,
    node: &Node,
    plain: ValueId,
) -> Option<ValueId> {
    let result = node.results[0];
    (is_arithmetic(&node.op) && reader.dtype(result) == DType::F32).then_some(())?;
    let (whole, sizes, mut roots) = (reader.whole(result), reader.sizes(result), Vec::new());
    find_roots(reader, &whole, DEEPEST, &mut roots);
    roots.iter().find_map(|root| {
        let is_row = |&axis: &usize| sizes[axis] == 1 || root.varies(axis);
        let (rows, features): (Vec<usize>, Vec<usize>) = (0..sizes.len()).partition(is_row);
        (!features.is_empty()).then_some(())?;
        let [result, root] = [&whole, root].map(|it| it.grouped(&[&rows, &features]));
        let norm = Norm::under(reader, root)?;
        let (weight, bias) = norm.affine(&result)?;
        // Other layouts are left to XLA, unless this is a layer norm of channels that come first.
        let is_innermost = matches!(norm.input.axes[REDUCED][..], [Mode { stride: 1, .. }]);
        (is_innermost || (features.len() == 1 && weight.vector.is_some())).then_some(())?;

        let width = result.size(REDUCED);
        let flat = [permuted(&sizes, &rows), vec![width]].concat();
        let mut operands = vec![norm.input.materialize(build)?];
        operands[0] = build.reshaped(operands[0], &flat);
        for vector in [Some(weight), bias].into_iter().flatten() {
            operands.push(vector.materialize(build, width)?);
        }
        let order = [rows, features].concat();
        let turned = build.transposed(plain, &order);
        operands.push(build.reshaped(turned, &flat));
        let composite =
            Composite::Norm { centered: norm.centered, eps: (norm.eps as f32).to_bits() };
        let marked = build.apply(Op::Composite(composite), &operands, &flat);
        let marked = build.reshaped(marked, &permuted(&sizes, &order));
        Some(build.transposed(marked, &inverse(&order)))
    })
}

fn is_arithmetic(op: &Op) -> bool {
    use Binary::*;
    matches!(op, Op::Binary(Add | Subtract | Multiply | Divide))
}

fn find_roots(reader: &Reader<'_>, access: &Access, depth: usize, roots: &mut Vec<Access>) {
    if root(reader, access).is_some() {
        roots.extend((!roots.contains(access)).then(|| access.clone()));
    } else if depth > 0 && reader.maker(access.value).is_some_and(|it| is_arithmetic(&it.op)) {
        for operand in reader.op(access).into_iter().flat_map(|it| it.1) {
            find_roots(reader, &operand, depth - 1, roots);
        }
    }
}

/// What it is the square root of, and 1; or what it is the inverse square root of, and -1.
fn root(reader: &Reader<'_>, access: &Access) -> Option<(Access, i32)> {
    let node = reader.maker(access.value)?;
    let power = match node.op {
        Op::Unary(Unary::Sqrt) => 1,
        Op::Unary(Unary::Rsqrt) => -1,
        Op::Binary(Binary::Power) => match reader.number(node.operands[1])? {
            0.5 => 1,
            -0.5 => -1,
            _ => return None,
        },
        _ => return None,
    };
    Some((reader.resolved(access.of(node.operands[0])), power))
}

/// What it is the mean of.
fn mean(reader: &Reader<'_>, access: &Access) -> Option<Access> {
    let (sum, scale) = reader.unscaled(access.clone());
    is_near(scale * access.size(REDUCED) as f64, 1.0).then_some(())?;
    reader.reduced(&sum, Binary::Add, 0.0)
}

/// What it is the square of.
fn square(reader: &Reader<'_>, access: &Access) -> Option<Access> {
    match reader.op(access)? {
        (Op::Binary(Binary::Multiply), x) if reader.same(&x[0], &x[1]) => x.into_iter().next(),
        (Op::Binary(Binary::Power), x) if reader.number(x[1].value)? == 2.0 => x.into_iter().next(),
        _ => None,
    }
}

/// What it is, before its mean was subtracted.
fn centered(reader: &Reader<'_>, access: &Access) -> Option<Access> {
    let [x, center] = reader.binary(access, Binary::Subtract)?;
    reader.same(&mean(reader, &center)?, &x).then_some(x)
}

/// A number, times perhaps a value that is the same for all rows.
#[derive(Clone)]
struct Vector {
    number: f64,
    vector: Option<Access>,
}

impl Vector {
    fn materialize(&self, build: &mut Builder<'_>, width: usize) -> Option<ValueId> {
        match &self.vector {
            Some(vector) if self.number == 1.0 => vector.grouped(&[&[REDUCED]]).materialize(build),
            Some(_) => None,
            None => {
                let repeated = Array::new(shape![width; f32], &vec![self.number as f32; width]);
                Some(build.constant(repeated.ok()?))
            }
        }
    }
}

/// A product, by what it is made of.
#[derive(Clone)]
struct Product {
    /// The powers of the input, its mean, their difference and the standard deviation.
    powers: [i32; 4],
    weight: Vector,
}

impl Product {
    fn number(number: f64) -> Product {
        Product { powers: [0; 4], weight: Vector { number, vector: None } }
    }

    fn part(index: usize, power: i32) -> Product {
        let mut product = Product::number(1.0);
        product.powers[index] = power;
        product
    }

    /// `None` if a part comes twice, even to cancel: infinities do not.
    fn times(mut self, other: Product) -> Option<Product> {
        for (own, power) in self.powers.iter_mut().zip(other.powers).filter(|it| it.1 != 0) {
            (std::mem::replace(own, power) == 0).then_some(())?;
        }
        (self.weight.vector.is_none() || other.weight.vector.is_none()).then_some(())?;
        self.weight.number *= other.weight.number;
        self.weight.vector = self.weight.vector.or(other.weight.vector);
        Some(self)
    }

    fn inverse(self) -> Option<Product> {
        let Product { powers, weight: Vector { number, vector: None } } = self else { return None };
        Some(Product { powers: powers.map(|power| -power), ..Product::number(number.recip()) })
    }
}

struct Norm<'a> {
    reader: &'a Reader<'a>,
    input: Access,
    centered: bool,
    eps: f64,
    root: Access,
    /// Of the standard deviation, in `root`.
    power: i32,
}

impl<'a> Norm<'a> {
    fn under(reader: &'a Reader<'a>, root: Access) -> Option<Norm<'a>> {
        let (padded, power) = self::root(reader, &root)?;
        let (mut variance, eps) = reader.with_number(&padded, Binary::Add).unwrap_or((padded, 0.0));
        if let Some((unclipped, 0.0)) = reader.with_number(&variance, Binary::Maximum) {
            variance = unclipped;
        }
        let mean_square = |access: &Access| square(reader, &mean(reader, access)?);
        let (input, centered) = match reader.binary(&variance, Binary::Subtract) {
            Some([of_squares, of_mean]) => {
                let x = mean_square(&of_squares)?;
                reader.same(&mean(reader, &square(reader, &of_mean)?)?, &x).then_some((x, true))?
            }
            None => {
                let x = mean_square(&variance)?;
                centered(reader, &x).map_or((x, false), |x| (x, true))
            }
        };
        (eps >= 0.0).then_some(Norm { reader, input, centered, eps, root, power })
    }

    /// The weight and the bias with which it gives `result`.
    fn affine(&self, result: &Access) -> Option<(Vector, Option<Vector>)> {
        let mut terms = self.terms(result, 2)?;
        let bias =
            terms.iter().position(|it| it.powers == [0; 4]).map(|at| terms.remove(at).weight);
        terms.sort_by_key(|term| term.powers);
        let weight = match (&terms[..], self.centered) {
            ([Product { powers: [1, 0, 0, -1], weight }], false) => weight,
            ([Product { powers: [0, 0, 1, -1], weight }], true) => weight,
            // As a batch norm is often written: the input and its mean are scaled apart.
            (
                [
                    Product { powers: [0, 1, 0, -1], weight: of_mean },
                    Product { powers: [1, 0, 0, -1], weight },
                ],
                true,
            ) if (-of_mean.number, &of_mean.vector) == (weight.number, &weight.vector) => weight,
            _ => return None,
        };
        Some((weight.clone(), bias))
    }

    /// The products that it is the sum of.
    fn terms(&self, access: &Access, depth: usize) -> Option<Vec<Product>> {
        let split = || {
            let (op, operands) = self.reader.op(access).filter(|_| depth > 0)?;
            let sign = match op {
                Op::Binary(Binary::Add) => 1.0,
                Op::Binary(Binary::Subtract) => -1.0,
                _ => return None,
            };
            let mut terms = self.terms(&operands[1], depth - 1)?;
            terms.iter_mut().for_each(|term| term.weight.number *= sign);
            terms.extend(self.terms(&operands[0], depth - 1)?);
            terms.iter().any(|term| term.powers != [0; 4]).then_some(terms)
        };
        split().or_else(|| Some(vec![self.product(access, DEEPEST)?]))
    }

    fn product(&self, access: &Access, depth: usize) -> Option<Product> {
        let reader = self.reader;
        let is_input = |x: Option<Access>| x.is_some_and(|x| reader.same(&x, &self.input));
        if let Some(number) = reader.number(access.value) {
            return (number == 0.0 || is_moderate(number)).then(|| Product::number(number));
        } else if *access == self.root {
            return Some(Product::part(3, self.power));
        } else if reader.same(access, &self.input) {
            return Some(Product::part(0, 1));
        } else if is_input(mean(reader, access)) {
            return Some(Product::part(1, 1));
        } else if is_input(centered(reader, access)) {
            return Some(Product::part(2, 1));
        }
        let split = || {
            let (op, operands) = reader.op(access).filter(|_| depth > 0)?;
            let part = |at: usize| self.product(&operands[at], depth - 1);
            match op {
                Op::Binary(Binary::Multiply) => part(0)?.times(part(1)?),
                Op::Binary(Binary::Divide) => part(0)?.times(part(1)?.inverse()?),
                Op::Unary(Unary::Negate) => part(0)?.times(Product::number(-1.0)),
                _ => None,
            }
        };
        let is_vector =
            !access.varies(0) && access.axes[REDUCED].iter().all(|mode| mode.stride > 0);
        let vector = || Product {
            powers: [0; 4],
            weight: Vector { number: 1.0, vector: Some(access.clone()) },
        };
        split().filter(|it| it.powers != [0; 4]).or_else(|| is_vector.then(vector))
    }
}
