use super::data;
use crate::support::*;

#[test]
#[ignore = "needs ZMLC_TEST_DATA"]
fn all_digits_equal_pytorchs_in_process_and_from_an_artifact() {
    let sandbox = Sandbox::new();
    let reference = std::fs::read(data("reference/mnist_digits.txt")).unwrap();
    let files = ["mnist/t10k-images-idx3-ubyte.gz", "mnist/t10k-labels-idx1-ubyte.gz"].map(data);
    for (model, flags, digits) in [
        (data("mnist/mnist.pt"), "--export m.zmlc --digits a", "a"),
        (sandbox.path("m.zmlc"), "--digits b", "b"),
    ] {
        let printed = sandbox.example("mnist", flags).arg(model).args(&files).succeeds();
        assert!(printed.out.ends_with("correct: 9826/10000\n"), "{}", printed.out);
        assert!(sandbox.read(digits) == reference, "some digit differs from PyTorch's");
    }
}
