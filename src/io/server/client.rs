//! Requests to the server, with retries.

use std::io::Read;
use std::time::{Duration, Instant};

use reqwest::blocking::{Client, RequestBuilder};
use reqwest::{StatusCode, Url, header, redirect};
use serde_json::Value;

use super::config::ServerConfig;
use crate::error::{Error, Result};
use crate::io::download::cause;
use crate::monitor::Monitor;
use crate::redact;

/// The wait before the first retry. It doubles each time, up to `LONGEST_WAIT`.
const FIRST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(300);
/// How often a wait checks for a stop signal.
const POLL: Duration = Duration::from_millis(50);
const MAX_REPLY_BYTES: u64 = 64 << 20;

#[derive(Clone)]
pub struct Server {
    client: Client,
    base: Url,
    api_key: Option<String>,
    pub max_retries: u32,
    monitor: Monitor,
    /// Its URL without secrets, for messages.
    pub name: String,
}

/// Why a request gave no usable response.
pub struct Failure {
    pub status: Option<StatusCode>,
    pub error: Error,
    /// Set if a retry may succeed: how long the server asks the client to wait.
    retry_after: Option<Duration>,
}

impl Failure {
    /// Whether the server rejected the request as malformed.
    pub fn is_bad_request(&self) -> bool {
        self.status.is_some_and(|status| [400, 422].contains(&status.as_u16()))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl Server {
    pub fn new(config: &ServerConfig, monitor: &Monitor) -> Result<Self> {
        let base = config.base()?;
        let api_key = config.api_key_env.as_ref().map(|name| {
            let key = std::env::var(name).ok().map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
            key.ok_or_else(|| {
                Error::input("the environment variable for the server's API key is not set")
                    .hint("export the variable that `api_key_env` names")
            })
        });
        // The API key must reach no other host, either by a redirect or unencrypted through a proxy.
        let mut client = Client::builder()
            .timeout(Duration::from_secs_f64(config.timeout))
            .redirect(redirect::Policy::none());
        if base.scheme() == "http" {
            client = client.no_proxy();
        }
        Ok(Self {
            client: client.build().map_err(|error| Error::failed(cause(&error)))?,
            name: redact::url(base.as_str()),
            base,
            api_key: api_key.transpose()?,
            max_retries: config.max_retries,
            monitor: monitor.without_repeats(),
        })
    }

    fn url(&self, path: String) -> Url {
        let mut url = self.base.clone();
        url.set_path(&path);
        url
    }

    /// Redacts and shortens text from the server, which may echo the API key.
    fn shown(&self, text: &str) -> String {
        let text = self.api_key.as_ref().map_or(text.into(), |key| text.replace(key, "[the key]"));
        redact::shown(text.trim()).chars().take(400).collect()
    }

    fn send_once(&self, request: RequestBuilder) -> Result<String, Failure> {
        let lost = |why: &str| Failure {
            status: None,
            error: Error::failed(format!("{} gave no answer: {}", self.name, self.shown(why)))
                .hint("check that the server is running there, then run the same command again"),
            retry_after: Some(Duration::ZERO),
        };
        let request = if let Some(key) = &self.api_key { request.bearer_auth(key) } else { request };
        let response = request.send().map_err(|error| lost(&cause(&error)))?;
        let status = response.status();
        let requested_seconds =
            response.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        let mut body = String::new();
        response.take(MAX_REPLY_BYTES).read_to_string(&mut body).map_err(|error| lost(&error.to_string()))?;
        if status.is_success() {
            return Ok(body);
        }
        let reply: Value = body.parse().unwrap_or_default();
        let reason = reply["error"]["message"].as_str().or(reply["message"].as_str()).unwrap_or(&body);
        let message = format!("{} answered {status}: {}", self.name, self.shown(reason));
        let is_transient = [408, 429].contains(&status.as_u16())
            || status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED;
        let error = match status.as_u16() {
            _ if is_transient => {
                Error::failed(message).hint("once the server has recovered, run the same command again")
            }
            401 | 403 => Error::input(message).hint(
                "name the environment variable that holds the API key in `api_key_env` or --api-key-env",
            ),
            300..=399 => Error::input(message)
                .hint("redirects are not followed; use the URL that the server redirects to"),
            _ => Error::input(message),
        };
        let retry_after = is_transient
            .then(|| Duration::from_secs(requested_seconds.unwrap_or(0)).min(LONGEST_RETRY_AFTER));
        Err(Failure { status: Some(status), error, retry_after })
    }

    /// Sends a request, with retries. A response that `read` cannot parse, such as an aborted one, is retried too.
    fn send<T>(
        &self,
        request: impl Fn() -> RequestBuilder,
        read: impl Fn(&str) -> Option<T>,
    ) -> Result<T, Failure> {
        let mut retries = 0;
        loop {
            let failure = match self.send_once(request()).map(|body| (read(&body), body)) {
                Ok((Some(reply), _)) => return Ok(reply),
                Ok((None, body)) => Failure {
                    status: None,
                    error: Error::failed(format!(
                        "{} sent an incomplete or unexpected response: {}",
                        self.name,
                        self.shown(&body)
                    ))
                    .hint("the address must be the base of an OpenAI-compatible API"),
                    retry_after: Some(Duration::ZERO),
                },
                Err(failure) => failure,
            };
            let Some(requested_wait) = failure.retry_after.filter(|_| retries < self.max_retries) else {
                return Err(failure);
            };
            self.monitor.warn(format!("{}; trying again", failure.error));
            let until =
                Instant::now() + requested_wait.max(LONGEST_WAIT.min(FIRST_WAIT * (1 << retries.min(10))));
            while Instant::now() < until {
                self.monitor.check_stop().map_err(|error| Failure {
                    status: None,
                    error,
                    retry_after: None,
                })?;
                std::thread::sleep(POLL);
            }
            retries += 1;
        }
    }

    /// Posts to a `path` relative to the API's base URL.
    pub fn post<T>(&self, path: &str, body: &Value, read: impl Fn(Value) -> Option<T>) -> Result<T, Failure> {
        let url = self.url(format!("{}/{path}", self.base.path()));
        let request = || {
            self.client
                .post(url.clone())
                .header(header::CONTENT_TYPE, "application/json")
                .body(body.to_string())
        };
        self.send(request, |reply| read(reply.parse().ok()?))
    }

    /// The server's metrics, in Prometheus's text format.
    pub fn metrics(&self) -> Result<String, Failure> {
        let url = self.url(format!("{}/metrics", self.base.path().trim_end_matches("/v1")));
        self.send(|| self.client.get(url.clone()), |text| Some(text.into()))
    }

    /// The names of the models that it serves.
    pub fn models(&self) -> Result<Vec<String>> {
        let url = self.url(format!("{}/models", self.base.path()));
        let names = |text: &str| {
            let reply: Value = text.parse().ok()?;
            reply["data"].as_array()?.iter().map(|model| Some(model["id"].as_str()?.to_owned())).collect()
        };
        Ok(self.send(|| self.client.get(url.clone()), names)?)
    }
}
