//! Faults that are planted in a real kernel. The simulator must name each, and a kernel that is wrong must not be used.

use super::{cuda::*, simulator::Simulator, *};

fn attention() -> (Artifact, Array) {
    let x = noise(1, shape![2, 150, 64; f16]);
    let program =
        trace_fn(|x| Attention::new().forward(x, x, x).convert(DType::F32), x.shape().clone());
    (portable(Artifact::builder().entry("f", &program.unwrap())), x)
}

/// Edits the line that is the `nth` to have `part`.
fn edited(ptx: &str, part: &str, nth: usize, edit: fn(&str) -> String) -> String {
    let at = ptx.lines().enumerate().filter(|it| it.1.contains(part)).nth(nth).unwrap().0;
    Vec::from_iter(
        ptx.lines()
            .enumerate()
            .map(|(index, line)| if index == at { edit(line) } else { line.into() }),
    )
    .join("\n")
}

#[test]
fn the_simulator_names_each_kind_of_fault() {
    let (artifact, x) = attention();
    let [ptx] = &kernels_of(artifact.entry("f").unwrap().buckets().next().unwrap())[..] else {
        panic!("it is one kernel")
    };
    let run = |ptx: &str| {
        use zmlc_simulator::Buffer::{Input, Output};
        let mut output = vec![0; x.bytes().len()];
        let buffers = [(); 3].map(|()| Input(x.bytes())).into_iter().chain([Output(&mut output)]);
        zmlc_simulator::run(ptx, [6, 128], buffers.collect())
    };
    assert_eq!(run(ptx), Ok(()));
    type Edit = fn(&str) -> String;
    let (dropped, further): (Edit, Edit) = (|_| String::new(), |it| it.replace("+0]", "+65536]"));
    for (planted, named) in [
        (edited(ptx, "bar.sync", 0, dropped), "a race: it reads what another thread wrote"),
        (
            edited(ptx, "cp.async.cg", 1, |it| it.replacen("+2304]", "+144]", 1)),
            "a race: it writes what another thread uses",
        ),
        (edited(ptx, "cp.async.wait_all", 1, dropped), "a copy that was not awaited"),
        (edited(ptx, "ldmatrix", 0, |it| format!("bar.sync 0;\n{it}")), "missed a barrier"),
        (edited(ptx, "ld.global", 0, further), "out of bounds"),
        (edited(ptx, "ldmatrix", 0, further), "out of bounds"),
        (edited(ptx, "st.global", 0, further), "out of bounds"),
        (edited(ptx, "ldmatrix", 0, |it| it.replace("+0]", "+8]")), "misaligned"),
        (edited(ptx, "ld.global", 0, |it| it.replace("+0]", "+2]")), "misaligned"),
        (edited(ptx, "cp.async.cg", 0, dropped), "memory that was never written"),
        (edited(ptx, "st.global", 0, dropped), "of an output was never written"),
        (edited(ptx, "st.global", 0, |it| it.replace("+0]", "+4]")), "two values to one place"),
        (ptx.replacen("%ctaid.x", "%tid.x", 1), "a branch splits a warp"),
    ] {
        let fault = run(&planted).expect_err(named);
        assert!(fault.contains(named), "{named}: {fault}");
    }
}

#[test]
fn a_kernel_that_fails_its_trial_gives_way_to_the_plain_form() {
    let ((artifact, x), host) =
        (attention(), Platform::new(&options().kind(PlatformKind::Cpu)).unwrap());
    let expected = results(&trusted(&artifact), std::slice::from_ref(&x));
    let wrong: [fn(&str) -> String; 2] =
        [|ptx| ptx.replace("x4.trans", "x4"), |ptx| ptx.replace("bar.sync 0;", "")];
    for edit in wrong {
        let model = simulated(&artifact, &host, Simulator(edit));
        let (got, warned) = logged(|| results(&model, std::slice::from_ref(&x)));
        assert!(
            warned.contains("failed their trial") && warned.contains("zmlc_flash_f16"),
            "{warned}"
        );
        assert_near(&got[0], &expected[0], BF16, "the plain form");
    }
}
