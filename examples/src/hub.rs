//! Finds a model's files, in a folder or on the Hugging Face Hub.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, HFResult, RepoTypeModel};

use crate::progress::Progress;

/// Seconds that a download may stand still, unless `HF_HUB_DOWNLOAD_TIMEOUT` gives others.
const TIMEOUT: u64 = 60;
/// A download that is over sooner than this shows no progress.
const QUIET: Duration = Duration::from_secs(1);

type Repository = HFRepositorySync<RepoTypeModel>;

pub enum Source {
    Folder(PathBuf),
    Hub(Repository),
}

impl Source {
    /// The folder `model` if there is one, and otherwise the repository with that id.
    pub fn new(model: &str) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            return Ok(Self::Folder(path.into()));
        }
        ensure!(!path.exists(), "it is a file; give the model's folder");
        ensure!(is_hub_id(model), "there is no such folder");
        let (owner, name) = hf_hub::split_id(model);
        let client = HFClientSync::new().context("cannot set up the Hub client")?;
        Ok(Self::Hub(client.model(owner, name)))
    }

    /// The path of the file `name`, downloaded if need be, or `None` if the model has no such file.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            Self::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.is_file())),
            Self::Hub(repository) => fetch(repository, name),
        }
    }

    /// The path of a file that the model must have.
    pub fn get(&self, name: &str) -> Result<PathBuf> {
        self.find(name)?.with_context(|| match self {
            Self::Hub(_) if name == crate::checkpoint::CONFIG => {
                "there is no such folder, and the Hub has no model of that name".to_string()
            }
            _ => format!("it has no {name}"),
        })
    }
}

fn is_hub_id(model: &str) -> bool {
    let is_name = |part: &str| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        !part.is_empty() && !part.starts_with('.') && part.chars().all(allowed)
    };
    model.splitn(2, '/').all(is_name)
}

fn fetch(repository: &Repository, name: &str) -> Result<Option<PathBuf>> {
    // The cache comes first, so that a second run needs no network.
    let request = repository.download_file().filename(name);
    let result = match request.local_files_only(true).send() {
        Err(HFError::LocalEntryNotFound { .. }) => download(repository, name)?,
        cached => cached,
    };
    match result {
        Ok(path) => Ok(Some(path)),
        Err(HFError::EntryNotFound { .. } | HFError::RepoNotFound { .. }) => Ok(None),
        // The Hub answers alike for a model that is private and for one that does not exist.
        Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. }) => bail!(
            "there is no such folder, and the Hub has no model of that name that you may read \
             (a private or gated one needs HF_TOKEN)"
        ),
        Err(HFError::Request { source, url }) => {
            let error = anyhow::Error::new(source);
            let file = url.as_deref().unwrap_or(name);
            bail!("the download of {file} failed: {}", error.root_cause())
        }
        Err(error) => bail!("the download of {name} failed: {error}"),
    }
}

/// The client would wait for ever on a silent connection, so it runs on a thread that can be left.
fn download(repository: &Repository, name: &str) -> Result<HFResult<PathBuf>> {
    let (sender, news) = mpsc::channel();
    let (repository, file) = (repository.clone(), name.to_string());
    thread::spawn(move || {
        let request = repository.download_file().filename(file);
        let result = request.progress(Reporter(sender.clone())).send();
        sender.send(News::End(result)).ok();
    });

    let setting = env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok();
    let seconds = setting.and_then(|s| s.parse().ok()).unwrap_or(TIMEOUT);
    let progress = Progress::new(format!("downloading {name}"), 0);
    let start = Instant::now();
    loop {
        match news.recv_timeout(Duration::from_secs(seconds)) {
            Ok(News::Total(bytes)) => progress.set_total(bytes),
            Ok(News::Done(bytes)) if start.elapsed() > QUIET => progress.set_done(bytes),
            Ok(News::Done(_)) => {}
            Ok(News::End(result)) => return Ok(result),
            Err(RecvTimeoutError::Timeout) => bail!(
                "the download of {name} failed: nothing came for {seconds} seconds \
                 (HF_HUB_DOWNLOAD_TIMEOUT sets that limit)"
            ),
            Err(RecvTimeoutError::Disconnected) => bail!("the download of {name} broke off"),
        }
    }
}

enum News {
    Total(u64),
    Done(u64),
    End(HFResult<PathBuf>),
}

struct Reporter(Sender<News>);

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else {
            return;
        };
        let news = match event {
            DownloadEvent::Start { total_bytes, .. } => News::Total(*total_bytes),
            DownloadEvent::Progress { files } if !files.is_empty() => {
                News::Done(files[0].bytes_completed)
            }
            DownloadEvent::AggregateProgress {
                bytes_completed, ..
            } => News::Done(*bytes_completed),
            _ => return,
        };
        // Nobody listens after a timeout.
        self.0.send(news).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_path_is_not_sent_to_the_hub() {
        assert!(is_hub_id("EleutherAI/pythia-1.4b") && is_hub_id("gpt2"));
        for path in [
            "", "./model", "/model", "a/b/c", "model/", "~/model", r"C:\m",
        ] {
            assert!(!is_hub_id(path), "{path}");
        }
    }
}
