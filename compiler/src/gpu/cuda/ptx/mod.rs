//! Writing a PTX kernel with Rust's operators. Each operation appends one instruction, and the driver's assembler optimizes them.
//!
//! All lanes of a warp take the same branches. Where they differ, a store has a guard.

mod memory;

use std::{
    cell::RefCell,
    fmt::{self, Display, Write},
    ops,
};

use zmlc_kernel_abi::Float;

pub(super) use self::memory::{Address, Global, Shared, await_copies};

/// The threads in a warp.
pub(super) const LANES: usize = 32;

/// The most shared memory that a kernel may declare.
pub(super) const SHARED: usize = 48 << 10;

/// The name is that of the entry. It takes the address of each operand, and then of each result.
pub(super) struct Kernel {
    pub name: String,
    pub code: String,
    pub blocks: usize,
    pub threads: usize,
}

#[derive(Default)]
struct Text {
    body: String,
    /// How many registers and labels there are. All kinds share one count.
    names: usize,
    parameters: usize,
}

thread_local! {
    static TEXT: RefCell<Text> = RefCell::default();
}

impl Kernel {
    /// `body` gets the address of `shared` bytes of shared memory.
    pub fn new(
        name: &str,
        [blocks, threads]: [usize; 2],
        shared: usize,
        body: impl FnOnce(Shared),
    ) -> Kernel {
        TEXT.take();
        body(Shared::start());
        let Text { body, names, parameters } = TEXT.take();
        let parameters = list((0..parameters).map(|at| format!(".param .u64 buffer{at}")));
        // Two larger blocks would leave a thread too few registers.
        let resident = if threads > 256 { 1 } else { 2 };
        let code = format!(
            ".version 7.4\n.target sm_80\n.address_size 64\n\
             .visible .entry {name}({parameters})\n.maxntid {threads}\n.minnctapersm {resident}\n{{\n\
             .shared .align 16 .b8 memory[{}];\n\
             .reg .b32 %r<{names}>;\n.reg .b64 %a<{names}>;\n.reg .pred %p<{names}>;\n{body}ret;\n}}\n",
            shared.max(16)
        );
        Kernel { name: name.into(), code, blocks, threads }
    }
}

fn fresh() -> usize {
    TEXT.with_borrow_mut(|text| {
        text.names += 1;
        text.names - 1
    })
}

fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    Vec::from_iter(items.into_iter().map(|it| it.to_string())).join(", ")
}

fn braces(items: &[impl Display]) -> String {
    format!("{{{}}}", list(items))
}

fn line(content: fmt::Arguments<'_>) {
    TEXT.with_borrow_mut(|text| writeln!(text.body, "{content}").expect("a string takes any text"));
}

fn made(instruction: &str, operands: &[&dyn Display]) -> Int {
    let result = Int::Register(fresh());
    line(format_args!("{instruction} {result}, {};", list(operands)));
    result
}

/// 32 bits, which count as signed where that matters.
#[derive(Clone, Copy)]
pub(crate) enum Int {
    Register(usize),
    Constant(u32),
}

/// The bits of an f32.
#[derive(Clone, Copy)]
pub(crate) struct Real(pub Int);

#[derive(Clone, Copy)]
pub(crate) struct Test(usize);

impl Display for Int {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Int::Register(number) => write!(f, "%r{number}"),
            Int::Constant(bits) => write!(f, "{}", bits as i32),
        }
    }
}

impl Display for Real {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Int::Constant(bits) => write!(f, "0f{bits:08X}"),
            register => register.fmt(f),
        }
    }
}

impl Display for Test {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%p{}", self.0)
    }
}

impl From<usize> for Int {
    fn from(value: usize) -> Int {
        Int::Constant(value.try_into().expect("a kernel is chosen only if its numbers fit"))
    }
}

impl From<f32> for Real {
    fn from(value: f32) -> Real {
        Real(Int::Constant(value.to_bits()))
    }
}

macro_rules! operators {
    ($type:ident, $wrap:expr; $($trait:ident $method:ident $instruction:literal),*) => {$(
        impl<T: Into<$type>> ops::$trait<T> for $type {
            type Output = $type;

            fn $method(self, other: T) -> $type {
                $wrap(made($instruction, &[&self, &other.into()]))
            }
        }
    )*};
}

operators!(Int, std::convert::identity; Add add "add.s32", Sub sub "sub.s32", Mul mul "mul.lo.s32",
    Div div "div.u32", Rem rem "rem.u32", BitAnd bitand "and.b32", BitOr bitor "or.b32",
    BitXor bitxor "xor.b32", Shl shl "shl.b32", Shr shr "shr.u32");
operators!(Real, Real; Add add "add.f32", Sub sub "sub.f32", Mul mul "mul.f32", Div div "div.full.f32");

fn tested(instruction: &str, a: impl Display, b: impl Display) -> Test {
    let result = Test(fresh());
    line(format_args!("{instruction} {result}, {a}, {b};"));
    result
}

impl Int {
    pub fn thread() -> Int {
        made("mov.u32", &[&"%tid.x"])
    }

    pub fn block() -> Int {
        made("mov.u32", &[&"%ctaid.x"])
    }

    /// A register of its own, which [`set`](Self::set) can change.
    pub fn variable(self) -> Int {
        made("mov.b32", &[&self])
    }

    pub fn set(self, value: Int) {
        line(format_args!("mov.b32 {self}, {value};"));
    }

    pub fn min(self, other: impl Into<Int>) -> Int {
        made("min.s32", &[&self, &other.into()])
    }

    pub fn max(self, other: impl Into<Int>) -> Int {
        made("max.s32", &[&self, &other.into()])
    }

    pub fn lt(self, other: impl Into<Int>) -> Test {
        tested("setp.lt.s32", self, other.into())
    }

    /// Each hex digit of `places` picks one of the eight bytes of `self` and `other`, or if 8 is added, its sign.
    pub fn bytes(self, other: impl Into<Int>, places: impl Into<Int>) -> Int {
        made("prmt.b32", &[&self, &other.into(), &places.into()])
    }

    pub fn to_real(self) -> Real {
        Real(made("cvt.rn.f32.s32", &[&self]))
    }

    /// The numbers that it holds in this format.
    pub fn widened(self, float: Float) -> Vec<Real> {
        match float {
            Float::F32 => vec![Real(self)],
            Float::BF16 => vec![Real(self << 16), Real(self & 0xffff_0000)],
            Float::F16 => [self, self >> 16].map(|it| Real(made("cvt.f32.f16", &[&it]))).into(),
        }
    }

    /// Of pairs of bf16.
    pub fn pair_times_plus(self, factor: Int, term: Int) -> Int {
        made("fma.rn.bf16x2", &[&self, &factor.variable(), &term.variable()])
    }

    /// Adds two pairs of bf16.
    pub fn plus_pair(self, other: Int) -> Int {
        self.pair_times_plus(0x3f80_3f80.into(), other)
    }

    /// A word of this format as [`multiply`] takes it.
    pub fn factor(self, float: Float) -> Int {
        if float == Float::F32 { made("cvt.rna.tf32.f32", &[&self]) } else { self }
    }
}

impl Real {
    pub fn variable(value: f32) -> Real {
        Real(Real::from(value).0.variable())
    }

    pub fn set(self, value: Real) {
        self.0.set(value.0);
    }

    pub fn times_plus(self, factor: impl Into<Real>, term: impl Into<Real>) -> Real {
        Real(made("fma.rn.f32", &[&self, &factor.into(), &term.into()]))
    }

    /// NaN if either is.
    pub fn max(self, other: impl Into<Real>) -> Real {
        Real(made("max.NaN.f32", &[&self, &other.into()]))
    }

    pub fn min(self, other: impl Into<Real>) -> Real {
        Real(made("min.NaN.f32", &[&self, &other.into()]))
    }

    pub fn lt(self, other: impl Into<Real>) -> Test {
        tested("setp.lt.f32", self, other.into())
    }

    pub fn exp2(self) -> Real {
        Real(made("ex2.approx.ftz.f32", &[&self]))
    }

    pub fn rsqrt(self) -> Real {
        Real(made("rsqrt.approx.f32", &[&self]))
    }

    /// Rounds it and `high` into the halves of a word. In f32 there is room for only itself.
    pub fn narrowed(self, high: Real, float: Float) -> Int {
        match float {
            Float::F32 => self.0,
            Float::F16 => made("cvt.rn.f16x2.f32", &[&high, &self]),
            Float::BF16 => made("cvt.rn.bf16x2.f32", &[&high, &self]),
        }
    }

    /// Combines the values of the lanes whose numbers differ only in the bits of `lanes`, which is between two powers of two.
    pub fn across(self, lanes: ops::Range<usize>, combine: fn(Real, Real) -> Real) -> Real {
        (lanes.start.ilog2()..lanes.end.ilog2()).fold(self, |own, bit| {
            combine(own, Real(made("shfl.sync.bfly.b32", &[&own.0, &(1 << bit), &31, &-1])))
        })
    }
}

impl Test {
    pub fn and(self, other: Test) -> Test {
        tested("and.pred", self, other)
    }

    pub fn or(self, other: Test) -> Test {
        tested("or.pred", self, other)
    }

    pub fn pick(self, yes: impl Into<Int>, no: impl Into<Int>) -> Int {
        made("selp.b32", &[&yes.into(), &no.into(), &self])
    }

    pub fn select(self, yes: impl Into<Real>, no: impl Into<Real>) -> Real {
        Real(self.pick(yes.into().0, no.into().0))
    }

    pub fn then(self, body: impl FnOnce()) {
        let end = fresh();
        line(format_args!("@!{self} bra.uni label{end};"));
        body();
        line(format_args!("label{end}:"));
    }
}

/// Runs `body` for `start`, `start + step` and so on below `end`.
pub(super) fn repeat(start: Int, end: Int, step: usize, body: impl FnOnce(Int)) {
    let (index, top) = (start.variable(), fresh());
    index.lt(end).then(|| {
        line(format_args!("label{top}:\n.pragma \"nounroll\";"));
        body(index);
        index.set(index + step);
        line(format_args!("@{} bra.uni label{top};", index.lt(end)));
    });
}

/// Waits for the block's threads, and then sees their stores.
pub(super) fn sync_block() {
    line(format_args!("bar.sync 0;"));
}

/// Likewise for the warp's.
pub(super) fn sync_warp() {
    line(format_args!("bar.warp.sync -1;"));
}

/// A warp's matrix of 16 rows times its one of 8 columns, plus `sums`. The lanes hold them as PTX's `mma` lays down.
///
/// A row or a column is eight words of this format, where f32 stands for TF32.
pub(super) fn multiply(
    float: Float,
    left: [Int; 4],
    right: [Int; 2],
    sums: [Real; 4],
) -> [Real; 4] {
    let results = [(); 4].map(|()| Real(Int::Register(fresh())));
    let operands = list([braces(&results), braces(&left), braces(&right), braces(&sums)]);
    let (depth, name) = match float {
        Float::BF16 => (16, "bf16"),
        Float::F16 => (16, "f16"),
        Float::F32 => (8, "tf32"),
    };
    line(format_args!("mma.sync.aligned.m16n8k{depth}.row.col.f32.{name}.{name}.f32 {operands};"));
    results
}
