from . import envs as envs
from . import models as models
from . import plot as plot
from .agent.agent import Agent as Agent
from .agent.decision import Decision as Decision
from .agent.decision import Decisions as Decisions
from .beliefs.protocol import Belief as Belief
from .beliefs.protocol import Moments as Moments
from .beliefs.protocol import Scores as Scores
from .diagnostics.path import simulated_path as simulated_path
from .envs.protocol import Env as Env
from .evaluation import evaluate as evaluate
from .logs.learning import learn_from_log as learn_from_log
from .logs.reader import read_log as read_log
from .models.model import Model as Model
from .planners.deep.planner import DeepValueIteration as DeepValueIteration
from .planners.epsilon_greedy import EpsilonGreedy as EpsilonGreedy
from .planners.gittins import Gittins as Gittins
from .planners.information_directed import InformationDirected as InformationDirected
from .planners.lookahead import Lookahead as Lookahead
from .planners.protocol import Planner as Planner
from .planners.protocol import Situation as Situation
from .planners.thompson import Thompson as Thompson
from .planners.ucb import UCB as UCB
from .planners.value_iteration.planner import ValueIteration as ValueIteration
from .simulation import simulate as simulate

__version__: str
