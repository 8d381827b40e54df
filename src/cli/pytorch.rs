//! Recognizing PyTorch's files, which `zmlc compile` cannot take, and saying how to export them.

use std::path::Path;

use anyhow::{Result, bail};
use zmlc_runtime::{Weights, weights::Format};

/// A zip file lists its members at its end, and within this many bytes unless it has very many.
const DIRECTORY: usize = 1 << 20;

/// Fails, with the Python lines to run, if `content` is PyTorch's or `path` says so.
pub(super) fn refuse(path: &Path, content: &[u8]) -> Result<()> {
    let is_zip = content.starts_with(b"PK");
    let tail = &content[content.len().saturating_sub(DIRECTORY)..];
    let has = |member: &str| is_zip && tail.windows(member.len()).any(|it| it == member.as_bytes());
    let named =
        |extension: &str| path.extension().is_some_and(|it| it.eq_ignore_ascii_case(extension));
    let is_checkpoint = || {
        (is_zip || content.starts_with(b"\x80"))
            && Weights::open(path).is_ok_and(|weights| weights.format() == Some(Format::PyTorch))
    };

    let file = serde_json::Value::from(path.to_string_lossy());
    let example = "x = torch.randn(1, 3, 224, 224)  # an example of its input";
    let (what, lines) = if named("pt2")
        || has("archive_format")
        || has("serialized_exported_program")
    {
        let export =
            format!("torch.onnx.export(torch.export.load({file}), f=\"model.onnx\", dynamo=True)");
        ("a program from `torch.export`", vec![export])
    } else if has("constants.pkl") {
        let load =
            format!("model = torch.jit.load({file}).eval()  # needs a PyTorch from before 2.16");
        let export = "torch.onnx.export(model, (x,), \"model.onnx\", dynamo=False)";
        ("a TorchScript module", vec![load, example.into(), export.into()])
    } else if named("pt") || named("pth") || has("data.pkl") || is_checkpoint() {
        let lines = [
            "model = MyModel()  # the class that it was saved from",
            &format!("model.load_state_dict(torch.load({file}))"),
            example,
            "torch.onnx.export(model.eval(), (x,), \"model.onnx\")",
            "# or in one step, which also compares the artifact with the module:",
            "# zmlc.compile(model, \"model.zmlc\", example_inputs=(x,))",
        ];
        ("a PyTorch checkpoint, which holds weights and no program", lines.map(String::from).into())
    } else {
        return Ok(());
    };
    bail!(
        "{} is {what}\n  help: export it to ONNX in Python, and compile model.onnx:\n    import torch\n    {}",
        path.display(),
        lines.join("\n    ")
    )
}
