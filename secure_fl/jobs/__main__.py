"""How `gate.job.child` starts a job: `python -m secure_fl.jobs DESCRIPTOR [downloads]`."""

import socket
import sys

from secure_fl.jobs.process import serve

serve(socket.socket(fileno=int(sys.argv[1])), downloads="downloads" in sys.argv)
