//! Finding the dots that multiply tokens by a matrix, and bringing them into the product kernels' form:
//! the tokens first, and both summed over their last axis. A fixed matrix is packed where that pays.

use zmlc_kernel_abi::{Encoding, Filter, Float, MatrixCall, Method};
use zmlc_runtime::{DType, ProductType};

use super::{
    analysis::{Analysis, rewrite_blocks},
    fixed::Scope,
    operands::float,
    rewrite::{Patch, Rewrite},
};
use crate::{
    ir::{Block, Composite, Dot, Graph, Node, Op, Precision, ValueId, others},
    passes::{Builder, permuted},
};

/// The product kernels gain nothing on float rows shorter than this.
pub(crate) const SHORTEST: usize = 16;

/// Up to this many tokens, reading a matrix takes longer than the arithmetic, so packing gains nothing.
const MOST_UNPACKED_TOKENS: usize = 4;

/// Weights of more bytes than this are read where they are mapped, since packing copies them.
const LARGEST: usize = 1 << 30;

/// A decoder's call of more tokens than this reads prompts.
const STEP: usize = 16;

/// In which forms matrices may be multiplied.
#[derive(Clone, Copy)]
struct Packing {
    /// Whether those of f32 may be packed as they are.
    wide: bool,
    products: ProductType,
    decodes: bool,
}

pub(crate) fn find(graph: &mut Graph) {
    // A decoder's one-token program reads the matrices as they are, so packing would hold them twice.
    let filled = std::collections::HashSet::<_>::from_iter(
        graph
            .main
            .nodes
            .iter()
            .filter(|it| matches!(it.op, Op::Broadcast { .. }))
            .flat_map(|it| &it.results),
    );
    // One whose cache starts as zeros reads whole texts, and has no such program.
    let encodes = graph.main.any(&|it| {
        matches!(it.op, Op::Composite(Composite::Store)) && filled.contains(&it.operands[1])
    });
    let decodes = !encodes
        && graph.main.any(&|node| {
            matches!(
                node.op,
                Op::Composite(
                    Composite::Write { .. }
                        | Composite::Store
                        | Composite::Recurrence
                        | Composite::Stateful(_)
                )
            )
        });
    let tokens = graph.main.nodes.iter().find_map(|node| match node.op {
        Op::Composite(Composite::Store | Composite::Recurrence | Composite::Stateful(_)) => {
            graph.main.types[node.operands[0]].dim(0).ok()
        }
        _ => None,
    });
    graph.step_tokens = tokens.filter(|&it| it <= STEP);
    let may_pack = !decodes && Scope::of_main(graph).weights <= LARGEST;
    let packing = Packing { wide: may_pack, products: graph.products, decodes };
    rewrite_blocks(graph, |analysis| mark(analysis, packing, |_| true));
}

/// Marks only the products in f32 and of default precision whose matrix already lies in rows, if `takes` it and that many tokens.
pub(crate) fn find_rows(
    analysis: &Analysis<'_>,
    takes: fn(&MatrixCall, usize) -> bool,
) -> Option<Block> {
    let packing = Packing { wide: false, products: ProductType::F32, decodes: false };
    mark(analysis, packing, |Product { input, matrix, precision, result, .. }| {
        let is_wide = |value| analysis.shape(value).dtype() == DType::F32;
        *precision == Precision::Default
            && [input.value, *result].into_iter().all(is_wide)
            && matrix.as_rows(analysis).is_some_and(|(_, it, _)| takes(&it, input.counts()[0]))
    })
}

fn mark(
    analysis: &Analysis<'_>,
    packing: Packing,
    wanted: impl Fn(&Product) -> bool,
) -> Option<Block> {
    let mut rewrite = Rewrite::new(analysis.block);
    for (index, node) in analysis.live() {
        if let Some(product) = Product::of(analysis, node).filter(&wanted) {
            rewrite.patch(index, node, |patch| product.rewrite(analysis, patch, packing));
        }
    }
    rewrite.finish()
}

/// One operand of a dot without batch axes.
pub(crate) struct Side {
    pub value: ValueId,
    /// The axes that the result keeps, and those that are summed.
    pub axes: [Vec<usize>; 2],
    /// Its sizes along them.
    sizes: [Vec<usize>; 2],
}

impl Side {
    pub fn counts(&self) -> [usize; 2] {
        [0, 1].map(|part| self.sizes[part].iter().product())
    }

    /// If it is a matrix with a row for each output, or the transpose of one: that matrix, how it is
    /// stored, and the value that stores it.
    fn as_rows(&self, analysis: &Analysis<'_>) -> Option<(ValueId, MatrixCall, ValueId)> {
        let (view, [rows, columns]) = (analysis.view(self.value, false), self.counts());
        let strides = self.axes.clone().map(|axes| view.stride(axes));
        let is_whole = analysis.sizes(view.base) == [rows, columns]
            && (rows == 1 || strides[0] == Some(columns))
            && (columns == 1 || strides[1] == Some(1));
        let plain = (self.axes == [[0], [1]]).then_some(self.value);
        let matrix = is_whole.then_some(view.base).or(plain)?;
        let (call, operands) = analysis.matrix(matrix)?;
        Some((matrix, call, operands[0]))
    }

    fn encoding(&self, analysis: &Analysis<'_>) -> Option<Encoding> {
        self.as_rows(analysis).map(|(_, call, _)| call.encoding)
    }

    /// Whether it is the same on every call, as far as can be seen.
    fn is_weight(&self, analysis: &Analysis<'_>) -> bool {
        let stored = self.as_rows(analysis).map(|(.., stored)| stored);
        analysis.is_fixed(self.value) || stored.is_some_and(|it| analysis.is_captured(it))
    }

    /// Whether the elements of each sum are adjacent.
    fn lies_along_sums(&self, analysis: &Analysis<'_>) -> bool {
        analysis.view(self.value, false).stride(self.axes[1].iter().copied()) == Some(1)
    }
}

pub(crate) struct Product {
    pub input: Side,
    pub matrix: Side,
    /// Whether the matrix is the left operand, so that its rows come first in the result.
    rows_first: bool,
    precision: Precision,
    result: ValueId,
}

impl Product {
    pub fn of(analysis: &Analysis<'_>, node: &Node) -> Option<Product> {
        let Op::Dot(Dot { batch, summed, precision }) = &node.op else { return None };
        let is_floats = |&id: &ValueId| {
            float(analysis.shape(id).dtype()).is_some() && !analysis.shape(id).is_empty()
        };
        (batch[0].is_empty() && node.operands.iter().chain(&node.results).all(is_floats))
            .then_some(())?;
        let [left, right] = [0, 1].map(|at| {
            let value = node.operands[at];
            let axes = [others(analysis.shape(value), &summed[at]), summed[at].clone()];
            let sizes = axes.clone().map(|axes| permuted(&analysis.sizes(value), &axes));
            Side { value, axes, sizes }
        });
        // How well a side serves as the matrix. A fixed one can be rearranged once.
        let merit = |side: &Side| {
            let is_rows = side.as_rows(analysis).is_some();
            (is_rows || analysis.is_fixed(side.value)).then(|| (side.is_weight(analysis), is_rows))
        };
        let rows_first = merit(&left) > merit(&right);
        let (input, matrix) = if rows_first { (right, left) } else { (left, right) };
        merit(&matrix)?;
        let suits = match matrix.encoding(analysis) {
            // These kernels round the input.
            Some(blocks) if blocks.is_quantized() => *precision == Precision::Default,
            // The dot kernel spares the transposes of many columns and of their result.
            _ if rows_first
                && input.counts()[0] > MOST_UNPACKED_TOKENS
                && !input.lies_along_sums(analysis) =>
            {
                false
            }
            // For a matrix that the program picks, XLA would convert the whole stack.
            _ => {
                matrix.counts()[1] >= SHORTEST
                    || matrix.as_rows(analysis).is_some_and(|it| it.1.layer.is_none())
            }
        };
        let (precision, result) = (*precision, node.results[0]);
        suits.then_some(Product { input, matrix, rows_first, precision, result })
    }

    pub fn may_round(&self) -> bool {
        self.precision == Precision::Default
    }

    /// Makes its result from a value that has a row for each token.
    pub fn define(&self, build: &mut Builder<'_>, rows: ValueId) {
        let [tokens, outputs] = [&self.input, &self.matrix].map(|side| &side.sizes[0][..]);
        let rows = build.reshaped(rows, &[tokens, outputs].concat());
        let mut order: Vec<usize> = (0..tokens.len() + outputs.len()).collect();
        order.rotate_left(if self.rows_first { tokens.len() } else { 0 });
        build.define(self.result, Op::Transpose { order }, &[rows]);
    }

    fn rewrite(
        &self,
        analysis: &Analysis<'_>,
        patch: &mut Patch<'_>,
        packing: Packing,
    ) -> Option<()> {
        let Product { input, matrix, .. } = self;
        let ([tokens, depth], [rows, _]) = (input.counts(), matrix.counts());
        let mut build = patch.build();
        let turned = build.transposed(input.value, &input.axes.concat());
        let flat = build.reshaped(turned, &[&input.sizes[0][..], &[depth]].concat());

        let encoding = matrix.encoding(analysis);
        let arranged = match matrix.as_rows(analysis) {
            Some((rows, ..)) => rows,
            // It is rearranged in the floats that it is stored in.
            None => {
                let stored = analysis.unconverted(matrix.value).0;
                let turned = build.transposed(stored, &matrix.axes.concat());
                let flat = build.reshaped(turned, &[rows, depth]);
                build.converted(flat, analysis.shape(matrix.value).dtype())
            }
        };
        let view = analysis.view(matrix.value, true);
        let is_wide =
            encoding.map_or(view.dtype == DType::F32, |it| it == Encoding::Dense(Float::F32));
        let mut marked = arranged;
        let asks = |products| packing.products == products && self.may_round();
        // Even a lone token gains by reading an f32 matrix in half its bytes.
        let narrows = asks(ProductType::BF16)
            && if packing.decodes {
                tokens > STEP
            } else {
                tokens > MOST_UNPACKED_TOKENS || is_wide
            }
            && depth % 2 == 0;
        let is_exact = analysis.shape(input.value).dtype() == DType::BF16
            && packing.products != ProductType::F32;
        let is_prompt = asks(ProductType::Auto) && packing.decodes && tokens > STEP;
        let paired = encoding
            .map_or(view.dtype == DType::BF16, |it| it == Encoding::Dense(Float::BF16))
            && (narrows
                || is_prompt
                || is_exact && tokens > if packing.decodes { STEP } else { MOST_UNPACKED_TOKENS });
        let halves = asks(ProductType::F16)
            && is_wide
            && (tokens <= MOST_UNPACKED_TOKENS || packing.decodes);
        if halves
            && analysis.is_fixed(matrix.value)
            && analysis.shape(matrix.value).dtype() == DType::F32
        {
            let narrow = build.converted(arranged, DType::F16);
            marked = build.converted(narrow, DType::F32);
        }
        let method = match encoding {
            Some(blocks) if blocks.is_quantized() => None,
            _ if narrows && !(paired && packing.decodes) => Some(Method::BF16),
            _ => {
                (packing.wide && tokens > MOST_UNPACKED_TOKENS && is_wide).then_some(Method::Direct)
            }
        };
        if let Some(method) = method.filter(|_| analysis.is_fixed(matrix.value)) {
            let stored = match matrix.axes.clone().map(|axes| view.stride(axes)) {
                [Some(down), Some(across)] => (view.base, float(view.dtype)?, [down, across, 0, 0]),
                _ => (arranged, float(analysis.shape(matrix.value).dtype())?, [depth, 1, 0, 0]),
            };
            let packed = patch.packed(Filter::matrix([rows, depth], method), stored, None);
            marked = patch.build().apply(
                Op::Composite(Composite::Packed(match method {
                    Method::BF16 => Encoding::PackedBF16,
                    _ => Encoding::Packed(Float::F32),
                })),
                &[packed, arranged],
                &[rows, depth],
            );
        }

        let (mut build, kept) = (patch.build(), input.sizes[0].len());
        let sizes = [&input.sizes[0][..], &[rows]].concat();
        let dot = Dot {
            batch: Default::default(),
            summed: [vec![kept], vec![1]],
            precision: self.precision,
        };
        let plain = build.value(analysis.shape(self.result).dtype(), &sizes);
        build.define(plain, Op::Dot(dot), &[flat, marked]);
        let product = build.apply(
            Op::Composite(Composite::Product { turned: self.rows_first && kept > 0, paired }),
            &[flat, marked, plain],
            &sizes,
        );
        self.define(&mut build, product);
        Some(())
    }
}
