//! `zmlc serve`.

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use zmlc_runtime::{Artifact, LoadOptions, PlatformOptions, weights::internal::file};
use zmlc_server::{Server, ServerOptions};

use super::{plugin, stdin, tasks::engine::EngineFlags};

/// Serve artifacts over HTTP: text models through OpenAI's API, and any other through the Open Inference Protocol
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  zmlc serve smol.zmlc minilm.zmlc --port 8080\n\nEnvironment:\n  ZMLC_API_KEY  keys, one on each line; every request must have one, as `Authorization: Bearer KEY`"
)]
pub(super) struct Args {
    /// The artifacts; a model's id is its file's name without the extension
    #[arg(required = true, value_name = "FILE", value_parser = stdin::or_path())]
    files: Vec<PathBuf>,
    /// The address to listen on; 0.0.0.0 opens it to other machines
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// With 0, the system picks one
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The most requests that a model works on at once; by default a generator's largest batch, or 16
    #[arg(long, value_name = "N")]
    parallel: Option<usize>,
    /// The most that wait for a model beside those; any more get 429. The default is 64
    #[arg(long, value_name = "N")]
    queue: Option<usize>,
    /// A file with an API key on each line, instead of ZMLC_API_KEY; may be repeated. Keys share no cached prompts
    #[arg(long, value_name = "FILE", value_parser = stdin::or_path())]
    api_key_file: Vec<PathBuf>,
    /// The most bytes in a request's body; the default is 16 MiB
    #[arg(long, value_name = "BYTES")]
    max_body: Option<usize>,
    /// The most open connections; the default is 1000
    #[arg(long, value_name = "N")]
    max_connections: Option<usize>,
    /// How long a client may stay silent, or take to send a body; the default is 30
    #[arg(long, value_name = "SECONDS")]
    idle_timeout: Option<u64>,
    /// How long requests may go on after SIGTERM; the default is 120
    #[arg(long, value_name = "SECONDS")]
    drain_timeout: Option<u64>,
    /// Fail instead of compiling if there is no native code for this machine
    #[arg(long)]
    strict: bool,
    /// Makes the random operators of a model repeatable, for requests that come in the same order
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Map snapshots of the files, which processes share, instead of copying them into memory
    #[arg(long)]
    map: bool,
    #[command(flatten)]
    engine: EngineFlags,
}

impl Args {
    fn keys(&self) -> Result<Vec<String>> {
        // A list without any is one empty key, which the server refuses.
        let listed = |text: &str| {
            let keys = text.split(['\r', '\n']).map(str::trim).filter(|key| !key.is_empty());
            let keys = Vec::from_iter(keys.map(String::from));
            if keys.is_empty() { vec![String::new()] } else { keys }
        };
        if self.api_key_file.is_empty() {
            let keys = std::env::var_os("ZMLC_API_KEY");
            return Ok(keys.map(|it| listed(&it.to_string_lossy())).unwrap_or_default());
        }
        let read = |path| fs::read(path).and_then(|content| Ok(listed(&file::text(&content)?)));
        // Without the path, in case the key was given in its place.
        let keys: Result<Vec<_>, _> = self.api_key_file.iter().map(read).collect();
        Ok(keys.context("cannot read the file of --api-key-file")?.concat())
    }

    fn options(&self) -> Result<ServerOptions> {
        let mut options = ServerOptions::default().stop_on_signals(true);
        options = self.keys()?.into_iter().fold(options, ServerOptions::api_key);
        options = self.parallel.into_iter().fold(options, ServerOptions::parallel);
        options = self.engine.cache_memory().into_iter().fold(options, ServerOptions::cache_memory);
        if self.engine.no_speculation {
            options = options.speculate(false);
        }
        options = self.queue.into_iter().fold(options, ServerOptions::queue);
        options = self.max_body.into_iter().fold(options, ServerOptions::max_body);
        options = self.max_connections.into_iter().fold(options, ServerOptions::max_connections);
        options = self
            .idle_timeout
            .map(Duration::from_secs)
            .into_iter()
            .fold(options, ServerOptions::idle_timeout);
        Ok(self
            .drain_timeout
            .map(Duration::from_secs)
            .into_iter()
            .fold(options, ServerOptions::drain_timeout))
    }
}

pub(super) fn run(args: &Args) -> Result<()> {
    let open = |path| if args.map { Artifact::open(path) } else { Artifact::read(path) };
    let artifacts: Vec<Artifact> = args.files.iter().map(open).collect::<Result<_, _>>()?;
    let mut server = Server::bind((args.host.as_str(), args.port), args.options()?)?;
    let devices = artifacts.iter().map(Artifact::device_count).max().unwrap_or(1);
    let platform = plugin::platform(&PlatformOptions::default().cpu_devices(devices))?;
    for (path, artifact) in args.files.iter().zip(&artifacts) {
        let stem = path.file_stem().filter(|_| !stdin::is_stdin(path));
        let options = args
            .seed
            .into_iter()
            .fold(LoadOptions::default().strict(args.strict), LoadOptions::seed);
        let loaded = artifact.load_with(&platform, options);
        server.add(&stem.map_or("model".into(), |stem| stem.to_string_lossy()), &loaded)?;
    }
    if let Some(draft) = args.engine.draft(&platform, args.strict)? {
        server.draft(&draft);
    }
    Ok(server.run()?)
}
