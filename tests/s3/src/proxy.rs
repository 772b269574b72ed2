//! The proxy, which passes one HTTP request at a time from each client to the server.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

const SLOW_DOWN: &[u8] = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\n\r\n";

/// What the proxy does to a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// This request and all later ones never reach the server.
    CutOff,
    /// This request and every third one after it are told to slow down.
    Throttle,
    /// The server carries the request out, and only half of its reply arrives.
    Truncate,
    /// From this request on, one bit is wrong in each chunk that is fetched.
    Alter,
    /// This request and all later ones take this much longer.
    Delay(Duration),
}

/// What has passed the proxy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// The number of requests.
    pub requests: usize,
    /// How many of those requests were PUTs or POSTs.
    pub writes: usize,
    /// The bytes in the requests' bodies.
    pub sent_bytes: usize,
    /// The bytes in the replies' bodies.
    pub fetched_bytes: usize,
}

#[derive(Default)]
pub(crate) struct Plan {
    pub traffic: Traffic,
    /// The fault, and the number of the request at which it begins.
    pub fault: Option<(Fault, usize)>,
}

pub(crate) fn serve(listener: &TcpListener, server: SocketAddr, plan: &Arc<Mutex<Plan>>) {
    for client in listener.incoming().flatten() {
        let plan = plan.clone();
        std::thread::spawn(move || -> io::Result<()> {
            client.set_nodelay(true)?;
            let mut client = BufReader::new(client);
            loop {
                relay(&mut client, server, &plan)?;
            }
        });
    }
}

/// Relays one request. An error ends the client's connection.
fn relay(client: &mut BufReader<TcpStream>, server: SocketAddr, plan: &Mutex<Plan>) -> io::Result<()> {
    let head = read_head(client)?;
    let length =
        head.lines().find_map(|line| line.to_lowercase().strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    client.read_exact(&mut body)?;

    let fault = {
        let Plan { traffic, fault } = &mut *plan.lock().unwrap();
        traffic.requests += 1;
        traffic.writes += usize::from(head.starts_with('P'));
        traffic.sent_bytes += body.len();
        fault.and_then(|(fault, first)| Some((fault, traffic.requests.checked_sub(first)?)))
    };
    match fault {
        Some((Fault::CutOff, _)) => return Err(ErrorKind::ConnectionAborted.into()),
        Some((Fault::Throttle, since)) if since % 3 == 0 => return client.get_mut().write_all(SLOW_DOWN),
        Some((Fault::Delay(delay), _)) => std::thread::sleep(delay),
        _ => {}
    }

    let (reply_head, mut reply_body) = exchange(server, &head, &body)?;
    plan.lock().unwrap().traffic.fetched_bytes += reply_body.len();
    let is_chunk =
        head.starts_with("GET") && head.lines().next().is_some_and(|line| line.contains("/chunks/"));
    if matches!(fault, Some((Fault::Alter, _))) && is_chunk {
        let middle = reply_body.len() / 2;
        reply_body[middle] ^= 1;
    }
    let reply = [reply_head.as_bytes(), &reply_body].concat();
    if fault == Some((Fault::Truncate, 0)) {
        client.get_mut().write_all(&reply[..reply.len() / 2])?;
        return Err(ErrorKind::ConnectionAborted.into());
    }
    client.get_mut().write_all(&reply)
}

/// Returns the head and the body of the server's reply. The request has a connection of its own, whose end marks the reply's end.
fn exchange(server: SocketAddr, head: &str, body: &[u8]) -> io::Result<(String, Vec<u8>)> {
    let mut server = TcpStream::connect(server)?;
    server.write_all(&[head.replacen("\r\n", "\r\nconnection: close\r\n", 1).as_bytes(), body].concat())?;
    let mut server = BufReader::new(server);
    let head = read_head(&mut server)?.replace("Connection: close\r\n", "");
    let mut body = Vec::new();
    server.read_to_end(&mut body).map(|_| (head, body))
}

fn read_head(input: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if input.read_line(&mut head)? == 0 {
            return Err(ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(head)
}
