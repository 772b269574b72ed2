//! A real S3 server on loopback, and a proxy in front of it that counts requests and injects faults.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use smolder_config::{RemoteConfig, Span};
use tempfile::TempDir;

use crate::Repository;

const SECRET: &str = "only-for-tests";
const START_TIMEOUT: Duration = Duration::from_secs(120);
const SLOW_DOWN: &[u8] = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n";

/// What the proxy does to a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// This request and all later ones never reach the server.
    CutOff,
    /// This request and every third one after it are told to slow down.
    Throttle,
    /// The server carries the request out, and only half of its reply arrives.
    Truncate,
}

/// The number of requests so far, and the fault with the number of the request at which it begins.
#[derive(Default)]
struct Plan {
    requests: usize,
    fault: Option<(Fault, usize)>,
}

pub struct Server {
    process: Child,
    dir: TempDir,
    proxy: SocketAddr,
    plan: Arc<Mutex<Plan>>,
}

impl Server {
    pub fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(dir.path().join("data/bucket")).unwrap();
        let bind = || TcpListener::bind("127.0.0.1:0").unwrap();
        let listener = bind();
        let address = bind().local_addr().unwrap();
        let mut minio = Command::new(std::env::var("SMOLDER_MINIO").expect("use hack/test unit"));
        minio.args(["server", "--quiet", "--address", &address.to_string(), "data"]).current_dir(&dir);
        minio.envs([("MINIO_ROOT_USER", SECRET), ("MINIO_ROOT_PASSWORD", SECRET)]).env("HOME", dir.path());
        minio.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_DRIVE_SYNC", "off")]);
        let mut process = minio.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let started = Instant::now();
        while !is_ready(address).unwrap_or(false) {
            if started.elapsed() > START_TIMEOUT {
                process.kill().unwrap();
            }
            assert_eq!(process.try_wait().unwrap(), None, "MinIO has not started");
            std::thread::sleep(Duration::from_millis(50));
        }

        let server = Self { process, dir, proxy: listener.local_addr().unwrap(), plan: Arc::default() };
        let plan = server.plan.clone();
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let plan = plan.clone();
                std::thread::spawn(move || (relay(&client, address, &plan), client.shutdown(Shutdown::Both)));
            }
        });
        server
    }

    /// Opens a tenant's repository, whose key is 32 times the byte `key`.
    pub fn repository(&self, tenant: &str, key: Option<u8>) -> Repository {
        self.repository_with_timeout(tenant, key, Duration::from_secs(60))
    }

    pub fn repository_with_timeout(&self, tenant: &str, key: Option<u8>, timeout: Duration) -> Repository {
        let key_file = key.map(|key| {
            let path = self.dir.path().join("key");
            std::fs::write(&path, format!("\u{feff}{}\r\n", hex::encode_upper([key; 32]))).unwrap();
            path
        });
        let endpoint = Some(format!("http://{}", self.proxy));
        let mut config = RemoteConfig::new("s3://bucket/a/b".into());
        config.endpoint = endpoint;
        config.key_file = key_file;
        config.timeout = Span(timeout);
        let env =
            [("AWS_ACCESS_KEY_ID", SECRET), ("AWS_SECRET_ACCESS_KEY", SECRET), ("HOME", "/nonexistent")];
        Repository::open(
            &config,
            &BTreeMap::from(env.map(|(name, value)| (name.into(), value.into()))),
            tenant,
        )
        .unwrap()
    }

    /// Counts requests from zero again, and sets the next fault. Returns the count so far.
    pub fn plan(&self, fault: Option<(Fault, usize)>) -> usize {
        std::mem::replace(&mut *self.plan.lock().unwrap(), Plan { requests: 0, fault }).requests
    }

    /// Waits until the count has reached `requests`.
    pub async fn await_requests(&self, requests: usize) {
        while self.plan.lock().unwrap().requests < requests {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn is_ready(address: SocketAddr) -> io::Result<bool> {
    let mut server = TcpStream::connect(address)?;
    server.write_all(b"GET /minio/health/cluster HTTP/1.0\r\nHost: localhost\r\n\r\n")?;
    Ok(io::read_to_string(server)?.contains(" 200 "))
}

/// Relays one request. The connection then ends, so that each connection is one request.
fn relay(mut client: &TcpStream, address: SocketAddr, plan: &Mutex<Plan>) -> io::Result<()> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let mut byte = [0];
        client.read_exact(&mut byte)?;
        head.extend(byte);
    }
    let head = String::from_utf8_lossy(&head).replacen("\r\n", "\r\nconnection: close\r\n", 1);
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    client.read_exact(&mut body)?;

    let fault = {
        let mut plan = plan.lock().unwrap();
        plan.requests += 1;
        plan.fault.and_then(|(fault, first)| Some((fault, plan.requests.checked_sub(first)?)))
    };
    match fault {
        Some((Fault::CutOff, _)) => return Ok(()),
        Some((Fault::Throttle, since)) if since % 3 == 0 => return client.write_all(SLOW_DOWN),
        _ => {}
    }
    let mut server = TcpStream::connect(address)?;
    server.write_all(&[head.as_bytes(), &body].concat())?;
    let mut reply = Vec::new();
    server.read_to_end(&mut reply)?;
    client
        .write_all(&reply[..if fault == Some((Fault::Truncate, 0)) { reply.len() / 2 } else { reply.len() }])
}
