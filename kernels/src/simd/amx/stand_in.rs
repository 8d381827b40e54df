//! The instructions in plain Rust, as Intel defines them, so that every processor can test the loops around them.

use std::cell::RefCell;

use super::{SIDE, Words, x86::Instructions};

type Register = [[u32; SIDE]; SIDE];

thread_local! {
    /// `None` while they have no shape, when any use of them faults.
    static REGISTERS: RefCell<Option<[Register; 8]>> = const { RefCell::new(None) };
}

pub(super) struct StandIn;

impl StandIn {
    pub fn configure(shapes: &[u8; 64]) {
        let widths = shapes[16..48].as_chunks().0.iter().map(|&it| u16::from_le_bytes(it));
        assert!(shapes[0] == 1 && shapes[1..16] == [0; 15]);
        assert!(
            widths.eq([[64; 8], [0; 8]].concat()) && shapes[48..] == [[16; 8], [0; 8]].concat()
        );
        assert!(REGISTERS.replace(Some([[[0; SIDE]; SIDE]; 8])).is_none(), "they are in use");
    }

    pub fn release() {
        REGISTERS.set(None);
    }
}

fn with(change: impl FnOnce(&mut [Register; 8])) {
    REGISTERS.with_borrow_mut(|all| change(all.as_mut().expect("they have a shape")));
}

impl Instructions for StandIn {
    unsafe fn zero<const T: u8>() {
        with(|all| all[usize::from(T)] = [[0; SIDE]; SIDE]);
    }

    unsafe fn load<const T: u8>(from: *const u32, stride: usize) {
        // SAFETY: the caller's promise.
        let row = |row: usize| unsafe { *from.byte_add(row * stride).cast() };
        with(|all| all[usize::from(T)] = std::array::from_fn(row));
    }

    unsafe fn store<const T: u8>(to: *mut u32, stride: usize) {
        with(|all| {
            for (row, &words) in all[usize::from(T)].iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { *to.byte_add(row * stride).cast() = words };
            }
        });
    }

    unsafe fn multiply<const SUMS: u8, const LEFT: u8, const RIGHT: u8>(words: Words) {
        with(|all| {
            let [sums, left, right] =
                all.get_disjoint_mut([SUMS, LEFT, RIGHT].map(usize::from)).unwrap();
            for (sums, left) in sums.iter_mut().zip(left) {
                for (column, sum) in sums.iter_mut().enumerate() {
                    let terms = left.iter().zip(&*right).map(|(&a, line)| [a, line[column]]);
                    *sum = match words {
                        Words::Pairs => {
                            // The low halves are summed apart from the high ones.
                            let [low, high] = [16, 0].map(|shift| {
                                let half = |word: u32| f32::from_bits(word << shift & 0xffff_0000);
                                terms.clone().map(|[a, b]| half(a) * half(b)).sum::<f32>()
                            });
                            (f32::from_bits(*sum) + (low + high)).to_bits()
                        }
                        Words::Bytes => terms
                            .flat_map(|[a, b]| a.to_le_bytes().into_iter().zip(b.to_le_bytes()))
                            .map(|(a, b)| i32::from(a) * i32::from(b.cast_signed()))
                            .fold(*sum, u32::wrapping_add_signed),
                    };
                }
            }
        });
    }
}
